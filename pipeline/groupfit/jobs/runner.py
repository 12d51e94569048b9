"""`run` and `check`: every selected fit of a job is attempted, and the failures are raised together."""

from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from groupfit.config.jobs import Job, read_job_file
from groupfit.config.options import FitOptions, JobOptions
from groupfit.errors import BusyError, GroupfitError, JobError
from groupfit.jobs.attempts import attempt_fit, attempt_fit_in_worker, report_error, run_logged_fit
from groupfit.jobs.recorder import JobRecorder
from groupfit.jobs.scheduling import Stage, plan_stages
from groupfit.result import Result
from groupfit.results.result_set import ResultSet
from groupfit.runtime import s3
from groupfit.runtime.logs import log
from groupfit.runtime.progress import progress
from groupfit.runtime.scratch import create_scratch_directory, enclosing_scratch_directory
from groupfit.runtime.workers import map_in_processes
from groupfit.sources.discovery.matches import list_matching_names
from groupfit.storage.metadata import RunMetadata
from groupfit.storage.runs import PublishedRun, open_storage
lazy from groupfit.execution.planning import RunPreview, preview_run, render_first_statement
lazy from groupfit.scan.shared_scan import SharedScanCache, create_shared_caches


def check_job(options: JobOptions) -> dict[str, RunPreview]:
    """Return what each fit would read, by name."""
    job = _load_job(options)
    outcomes: dict[str, RunPreview | GroupfitError] = {
        name: report_error(name, error) for name, error in job.rejected_fits.items()
    }
    with _track_progress(len(job.fits)):
        for name, fit in job.fits.items():
            outcomes[name] = attempt_fit(name, fit, partial(preview_run, fit))
            progress.finished_fit_count += 1
    return _unwrap_outcomes(outcomes)


def run_job(options: JobOptions) -> dict[str, Result]:
    """Run the fits, record their attempts, and return their results by name. With `show_sql`, a result is SQL."""
    job = _load_job(options)
    runner = _JobRunner(job.output_directory)
    try:
        with _track_progress(len(job.fits) + len(job.rejected_fits)):
            for name, error in job.rejected_fits.items():
                runner.add_outcome(name, datetime.now(UTC), report_error(name, error))
            for stage in plan_stages(job.fits, job.output_directory):
                runner.run_stage(stage)
    except BaseException:
        runner.recorder.checkpoint_rows(is_forced=True)
        raise
    try:
        runner.recorder.flush_rows()
    except GroupfitError as error:
        if not any(isinstance(outcome, GroupfitError) for outcome in runner.outcomes.values()):
            raise
        log.error("%s", error)  # the fits' own errors are raised
    return _unwrap_outcomes(runner.outcomes)


class _JobRunner:
    """Runs the stages of one job, and collects each fit's result, SQL or error."""

    def __init__(self, output_directory: str) -> None:
        self.outcomes: dict[str, Any] = {}
        self.recorder = JobRecorder(output_directory)

    def run_stage(self, stage: Stage) -> None:
        """Attempt every fit of `stage`."""
        with ExitStack() as stack:
            if stage.is_small:
                with suppress(GroupfitError, OSError):  # each fit then reports the error
                    stack.enter_context(
                        enclosing_scratch_directory.set(stack.enter_context(create_scratch_directory()))
                    )
            (self._run_in_workers if stage.worker_count > 1 else self._run_in_sequence)(stage)

    def _run_in_sequence(self, stage: Stage) -> None:
        """Run the fits of `stage` in this process."""
        scan_caches = create_shared_caches(stage.fits.values())
        for name, fit in stage.fits.items():
            if fit.show_sql:
                self.outcomes[name] = attempt_fit(name, fit, partial(render_first_statement, fit))
                continue
            self.recorder.checkpoint_rows(is_forced=not stage.is_small)  # a large fit may be long, or be killed
            attempted_at = datetime.now(UTC)
            try:
                # A cache is freed after its last fit.
                outcome = attempt_fit(name, fit, partial(_run_fit, fit, scan_caches.pop(id(fit), None)))
            except KeyboardInterrupt:
                self.recorder.record_failure(name, attempted_at, "The run was stopped by a signal.")
                raise
            self.add_outcome(name, attempted_at, outcome)

    def _run_in_workers(self, stage: Stage) -> None:
        """Run the fits of `stage` in worker processes. Their logs are replayed in the order of the fits."""
        progress.begin_stage(f"Fitting in {stage.worker_count} processes")
        attempt = partial(attempt_fit_in_worker, enclosing_scratch_directory.get())
        with closing(map_in_processes(attempt, stage.fits.items(), stage.worker_count)) as replies:
            for (name, fit), reply in zip(stage.fits.items(), replies, strict=True):
                if isinstance(reply, GroupfitError):
                    self.add_outcome(name, datetime.now(UTC), report_error(name, reply))
                    continue
                for record in reply.log_records:
                    if log.isEnabledFor(record.levelno):
                        log.logger.handle(record)
                if isinstance(reply.outcome, GroupfitError):
                    self.add_outcome(name, reply.attempted_at, reply.outcome)
                else:
                    outcome = attempt_fit(name, None, partial(_open_result, fit, *reply.outcome))
                    self.add_outcome(name, reply.attempted_at, outcome)
                self.recorder.checkpoint_rows(is_forced=False)

    def add_outcome(self, name: str, attempted_at: datetime, outcome: Result | GroupfitError) -> None:
        """Keep and record the outcome of an attempt."""
        self.outcomes[name] = outcome
        progress.finished_fit_count += 1
        if isinstance(outcome, Result):
            self.recorder.record_success(name, attempted_at, outcome.result_set.metadata)
        elif not isinstance(outcome, BusyError):  # the run that holds the output records its own attempt
            self.recorder.record_failure(name, attempted_at, str(outcome))


def _load_job(options: JobOptions) -> Job:
    s3.reset_connection()  # globs are listed before any engine starts
    return read_job_file(options, list_matching_names)


def _run_fit(options: FitOptions, scan_cache: SharedScanCache | None) -> Result:
    return Result(run_logged_fit(options, scan_cache))


def _open_result(options: FitOptions, directory: str, metadata: RunMetadata) -> Result:
    """Return the result that a worker published."""
    assert options.out
    return Result(ResultSet.from_run(PublishedRun(open_storage(options.out), directory, metadata)))


@contextmanager
def _track_progress(fit_count: int) -> Generator[None]:
    progress.fit_count, progress.finished_fit_count = fit_count, 0
    try:
        yield
    finally:
        progress.fit_count = 0


def _unwrap_outcomes[T](outcomes: dict[str, T | GroupfitError]) -> dict[str, T]:
    """Return `outcomes` if none is an error, and otherwise raise a JobError."""
    results = {name: outcome for name, outcome in outcomes.items() if not isinstance(outcome, GroupfitError)}
    if errors := {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, GroupfitError)}:
        raise JobError(results, errors)
    return results
