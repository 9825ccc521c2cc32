import numpy as np
import pytest
from layer_support import check, check_one_plan, check_rejected, normal, primitives, reference


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "shapes", [((3,), (3,)), ((0, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 5, 3), (4, 3, 2)), ((2, 0), (0, 3))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
def test_matmul(rng, shapes, dtype):
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in shapes)
    check("MatMul", {"a": a, "b": b}, oracle=[a @ b])


def test_gemm_scales_the_product_and_the_addend_separately(rng):
    inputs = {"a": normal(rng, 3, 4), "b": normal(rng, 5, 3), "c": normal(rng, 4, 1)}
    check("Gemm", inputs, alpha=0.3, beta=-2.0, transA=1, transB=1)


def test_gemm_ignores_the_addend_when_beta_is_zero(rng):
    a, b = normal(rng, 2, 3), normal(rng, 3, 2)
    check("Gemm", {"a": a, "b": b, "c": np.float32([np.nan])}, beta=0.0, oracle=[a @ b])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("aB,Bc", [(2, 1), (3, 4)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ijk,j->", [(2, 3, 4), (3,)]),
        (",i", [(), (3,)]),
        ("bA", [(2, 3)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("...ii,i->...i", [(2, 3, 3), (3,)]),
    ],
)
def test_einsum(rng, equation, shapes):
    inputs = {f"x{index}": normal(rng, *shape) for index, shape in enumerate(shapes)}
    check("Einsum", inputs, equation=equation, oracle=[np.einsum(equation, *inputs.values())])
    assert "Einsum" not in primitives("Einsum", inputs, equation=equation)


def test_grouped_matmul(rng):
    inputs = {"x": normal(rng, 5, 3), "w": normal(rng, 4, 2, 3), "i": rng.integers(0, 4, (5, 2))}
    check("GroupedMatMul", inputs | {"b": normal(rng, 4, 2)}, transB=1, oracle=reference)
    check_rejected("group index", "GroupedMatMul", inputs | {"i": inputs["i"] - 4}, transB=1)


def test_misfits_are_rejected(rng):
    a, b = normal(rng, 2, 3), normal(rng, 3, 4)
    check_rejected("inner sizes", "MatMul", {"a": a, "b": a})
    check_rejected("C must broadcast", "Gemm", {"a": a, "b": b, "c": normal(rng, 3, 2, 4)})
    check_rejected("output label", "Einsum", {"a": a}, equation="ij->ik")
    check_rejected("rank 2", "Einsum", {"a": a}, equation="ijk")
    check_rejected("square", "Det", {"a": a})


def test_new_sizes_share_a_plan(rng):
    def inputs(batch, rows):
        return {"a": normal(rng, batch, rows, 3), "b": normal(rng, batch, 3, rows)}

    check_one_plan("MatMul", inputs, [(1, 1), (2, 7)])
    check_one_plan("Einsum", inputs, [(1, 1), (2, 7)], equation="bik,bkj->bji")
