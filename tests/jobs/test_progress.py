from pathlib import Path

import groupfit
from groupfit.jobs import attempts
from groupfit.runtime.progress import progress


def test_progress_counts_the_fits_of_a_job(monkeypatch):
    Path("a.csv").write_text("x,y\n1,1\n2,3\n3,2\n")
    Path("job.toml").write_text('out = "out"\n[fits."${n}"]\nfor_each = { n = [1, 2] }\nsource = "a.csv"\ny = "y"')
    run_fit, observed = attempts.run_fit, []

    def observe_progress(*arguments):
        observed.append((progress.get_description().partition(".")[0], progress.get_fraction()))
        return run_fit(*arguments)

    monkeypatch.setattr(attempts, "run_fit", observe_progress)
    groupfit.run("job.toml")
    assert observed == [("0 of 2 fits done", 0), ("1 of 2 fits done", 0.5)]
    assert progress.get_description() == progress.stage
