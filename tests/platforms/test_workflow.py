from platforms.machines import INSTALLED, REPOSITORY, run

LINTERS = INSTALLED / "linters" / "bin"


def test_actionlint_accepts_the_workflows():
    workflows = list(REPOSITORY.glob(".github/workflows/*.yml"))
    assert workflows
    assert run(LINTERS / "actionlint", "-shellcheck", LINTERS / "shellcheck", *workflows) == ""
