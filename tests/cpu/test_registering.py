from runtime.serving import finish, start


def test_a_lowering_that_is_imported_on_demand_replaces_no_other():
    """If it did, a model's code would depend on what the process had compiled before."""
    finish(
        start("""
        from onnxjit.compiler.cpu import lower
        before = dict(lower.LOWERINGS)
        lower.register(["Add", "MatMulInteger"])
        assert "MatMulInteger" in lower.LOWERINGS and "TopK" not in lower.LOWERINGS
        lower.register()
        assert "TopK" in lower.LOWERINGS and before.items() <= lower.LOWERINGS.items()
        """)
    )
