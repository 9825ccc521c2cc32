"""Calling C++ code that may throw.

onnxruntime catches what an operator throws, so libraries report bad input that way. Through ctypes it would end the
process. A small generated function stands between the two, and turns an exception into a status.
"""

import ctypes
import functools
import sys
from typing import Any

from onnxjit import forking
from onnxjit.providers.plugin import abi, host

_ARGUMENTS = 4
_CREATE_STATUS = 0  # in OrtApi
_SOURCE = f"""
@_ZTISt9exception = external constant ptr
@unknown = private constant [21 x i8] c"an unknown exception\\00"
declare i32 @__gxx_personality_v0(...)
declare i32 @llvm.eh.typeid.for(ptr)
declare ptr @__cxa_begin_catch(ptr)
declare void @__cxa_end_catch()

define ptr @catching(ptr %function, ptr %create_status, ptr %status, ptr %a, ptr %b, ptr %c, ptr %d)
    personality ptr @__gxx_personality_v0 {{
  %result = invoke ptr %function(ptr %a, ptr %b, ptr %c, ptr %d) to label %returned unwind label %threw
returned:
  ret ptr %result
threw:
  %thrown = landingpad {{ptr, i32}} catch ptr @_ZTISt9exception catch ptr null
  %header = extractvalue {{ptr, i32}} %thrown, 0
  %kind = extractvalue {{ptr, i32}} %thrown, 1
  %exception = call ptr @__cxa_begin_catch(ptr %header)
  %standard_kind = call i32 @llvm.eh.typeid.for(ptr @_ZTISt9exception)
  %is_standard = icmp eq i32 %kind, %standard_kind
  br i1 %is_standard, label %ask, label %report
ask: ; what() follows the two destructors
  %methods = load ptr, ptr %exception
  %place = getelementptr ptr, ptr %methods, i32 2
  %what = load ptr, ptr %place
  %said = call ptr %what(ptr %exception)
  br label %report
report:
  %message = phi ptr [%said, %ask], [@unknown, %threw]
  %made = call ptr %create_status(i32 {abi.FAIL}, ptr %message)
  store ptr %made, ptr %status
  call void @__cxa_end_catch()
  ret ptr null
}}
"""


@functools.cache
@forking.postponed()
def _catcher() -> int:
    from onnxjit.codegen import llvm

    ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    engine = llvm.Engine([llvm.compile_object(_SOURCE, llvm.host())])
    address = engine.address("catching")
    engine.keep_forever()
    return address


def call(function: int, *arguments: Any) -> int:
    """As `abi.call`. What the function throws is raised as `ValueError`."""
    if sys.platform != "linux":
        return abi.call(function, *arguments)
    status, unused = abi.words([0]), [0] * (_ARGUMENTS - len(arguments))
    create_status = abi.method(host.API.address, _CREATE_STATUS)
    result = abi.call(_catcher(), function, create_status, status, *arguments, *unused)
    check(status[0])
    return result


def check(status: int) -> None:
    if status:
        raise ValueError(abi.take_message(status))
