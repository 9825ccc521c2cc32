from extending import X, in_new_process, model
from gpu_support import PROVIDERS, check


def use_the_examples():
    for op in ("Cube<offset = 2.0>", "Squash", "Reverse<axis = 1>", "Double"):
        check(PROVIDERS[0], model(f"y = example.{op}(x)"), {"x": X}, rtol=1e-6, atol=1e-6)


def test_the_documented_extensions_work(empty_cache):
    in_new_process(__file__, use_the_examples)
