import contextlib
import os
import signal

import pytest

import onnxjit
from fuzz import campaign, seeds, trial

CASES = 800


def unchanged(seed):
    return trial.Case(seed.name, seed.model.SerializeToString(), [seed.feeds], may_run_for_ever=False)


def test_a_seeded_campaign_finds_nothing(tmp_path):
    counts = campaign.run(0, range(CASES), tmp_path)
    assert counts.keys() == {"ran", "refused"}, "\n".join(path.read_text() for path in tmp_path.glob("*.txt"))
    # Mutations that were all refused at the door would test little.
    assert counts["ran"] > CASES // 3


@pytest.mark.parametrize("seed", seeds.networks(), ids=lambda seed: seed.name)
def test_the_networks_are_valid(seed):
    assert trial.attempt(unchanged(seed)) == trial.Outcome("ran")


@pytest.mark.filterwarnings("ignore:.*NCHWc")
def test_the_ort_files_are_valid():
    for seed, data in seeds.ort_files():
        assert len(onnxjit.InferenceSession(data).run(None, seed.feeds)) == len(seed.model.graph.output)


def test_a_foreign_exception_is_a_finding(monkeypatch):
    monkeypatch.setattr(onnxjit.InferenceSession, "run", lambda *arguments: [][0])
    assert trial.attempt(unchanged(seeds.networks()[0])).kind.startswith("IndexError")


@pytest.mark.parametrize(("cause", "kind"), [(signal.SIGSEGV, "crash"), (signal.SIGPROF, "hang")])
def test_a_death_is_a_finding_and_the_campaign_goes_on(tmp_path, cause, kind):
    case = trial.Case("empty", b"", [{}])
    with contextlib.closing(trial.Subject(tmp_path)) as subject:
        assert subject.attempt(case).kind == "refused"
        os.kill(subject._process.pid, cause)
        assert subject.attempt(case).kind.startswith(kind)
        assert subject.attempt(case).kind == "refused"
