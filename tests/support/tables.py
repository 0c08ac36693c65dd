"""Read a job's input and write its output with no service in between."""

import json

from queue_service.sdk.jobs.inputs import open_input
from queue_service.sdk.jobs.job import Job
from queue_service.sdk.jobs.outcomes import RowOutcome, check_result
from queue_service.templates import Template


def job_of(source, output, template, **options):
    document = {"prompt": template} if isinstance(template, str) else template
    return Job(source, output, document and Template(document), **options)


def prompts(source, template, **options):
    """Each row's prompt, or its failure."""
    with open_input(job_of(source, "unused.csv", template, **options)) as opened:
        return [item.failure or json.loads(item.request)["prompt"] for item in opened.items()]


def notes(source, template, **options):
    with open_input(job_of(source, "unused.csv", template, **options)) as opened:
        return opened.notes


def echo(request):
    return saying(request["prompt"])


def saying(*texts):
    return {"choices": [{"text": text, "finish_reason": "stop"} for text in texts]}


def answered(source, output, template, reply=echo, **options):
    """Write the output as if `reply` had answered each request. Returns the notes."""
    with open_input(job_of(source, output, template, **options)) as opened:
        items = list(opened.items())
        with opened.writing(shows_revision=False) as write:
            for item in items:
                if item.failure:
                    write(item, RowOutcome(item.failure))
                else:
                    response = {"status_code": 200, "body": reply(json.loads(item.request))}
                    write(item, check_result({"response": response}, item))
        return opened.notes


def with_schema(prompt, schema):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"prompt": prompt, "response_format": form}
