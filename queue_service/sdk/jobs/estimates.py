"""Estimate a job: check every row, run a sample, and extrapolate to the rest."""

import time

from queue_service.protocol.status import Status
from queue_service.protocol.usage import Usage
from queue_service.sdk.jobs import limits, sampling
from queue_service.sdk.jobs.dispatch import BatchDispatcher
from queue_service.sdk.jobs.items import fully_checked
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.progress import Progress
from queue_service.sdk.jobs.sampling import Round, Timing
from queue_service.sdk.jobs.steps import ServiceAccess, Steps, open_steps
from queue_service.sdk.jobs.summary import Estimate, Spending


def estimate_job(job: Job, service: ServiceAccess, progress: Progress) -> Estimate:
    """The sample's answers go in the journal, and no output is written."""
    with open_steps(job, progress) as steps:
        steps.read(fully_checked)
        reading_seconds = time.monotonic() - steps.began
        rounds: list[Round] = []
        tenant = None
        if steps.plan():
            with steps.dispatching(service) as dispatcher:
                dispatcher.collect_ended()
                rounds = _sample(steps, dispatcher)
                tenant = dispatcher.client.tenant()
        steps.check_answers()
        if outdated := steps.outdated():
            progress.say(f"A run will also redo {outdated:,} rows that earlier weights answered.")
        steps.journal.discard_failures()
        rows, requests, size = steps.journal.backlog()
        sample = steps.finish()
    if not requests:
        return Estimate(0, 0, 0, 0, None, 0, False, sample)
    if not (rounds := [each for each in rounds if each.timings]):
        return Estimate(rows, requests, None, None, None, None, False, sample)
    spending = sampling.expected_spending(rounds, requests, size)
    for note in (limits.rate_note(tenant, requests), limits.budget_note(tenant, spending)):
        if note:
            progress.say(note)
    # A run reads the rows again, and writing them takes about as long.
    seconds = sampling.expected_seconds(rounds, requests) + 2 * reading_seconds
    may_be_faster = not rounds[-1].fills_engines and requests > rounds[-1].concurrency
    # The sample may have fitted into the burst that the rate allows.
    if (least := limits.least_seconds(tenant, requests)) > seconds:
        seconds, may_be_faster = least, False
    input_tokens, output_tokens, cost, _ = spending
    return Estimate(
        rows, requests, input_tokens, output_tokens, cost, round(seconds, 3), may_be_faster, sample
    )


def _sample(steps: Steps, dispatcher: BatchDispatcher) -> list[Round]:
    client, rounds = dispatcher.client, list[Round]()
    limit = sampling.sample_limit(dispatcher.journal.backlog().requests)
    while count := sampling.next_round(rounds, limit):
        began = time.monotonic()
        batches, size = dispatcher.run_sample(count)
        seconds = time.monotonic() - began
        spending = Spending.total([client.spending(batch) for batch in batches])
        statuses = (status for batch in batches for status in client.statuses(batch["id"]))
        timings = [timing for status in statuses if (timing := _timing(status))]
        sent = sum(batch["request_counts"]["total"] for batch in batches)
        rounds.append(Round(sent, size, seconds, spending, timings))
        if len(rounds) == 1 and not steps.has_good_answer():
            break
    return rounds


def _timing(status: Status) -> Timing | None:
    if not (status.status == "succeeded" and status.started_at and status.finished_at):
        return None
    usage = Usage.of({"usage": status.usage})
    tokens = usage.output_tokens or usage.input_tokens or 1
    return Timing(status.started_at.timestamp(), status.finished_at.timestamp(), tokens)
