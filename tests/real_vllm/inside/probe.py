"""Answer questions with vLLM's own parser, request models and metrics. It starts no engine.

Each line of the input is a JSON list of a function below and its arguments.
"""

import argparse
import json
import os
import sys
from contextlib import redirect_stderr
from io import StringIO

# vLLM logs to standard output.
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

from prometheus_client import generate_latest  # noqa: E402
from pydantic import TypeAdapter  # noqa: E402
from vllm import AsyncEngineArgs, envs  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest  # noqa: E402
from vllm.entrypoints.openai.completion.protocol import CompletionRequest  # noqa: E402
from vllm.entrypoints.pooling.embed.protocol import EmbeddingRequest  # noqa: E402
from vllm.entrypoints.serve.tokenize import protocol as tokenizing  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.metrics.loggers import PrometheusStatLogger  # noqa: E402

REQUESTS = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
    "/tokenize": tokenizing.TokenizeRequest,
    "/detokenize": tokenizing.DetokenizeRequest,
}

parser, command = FlexibleArgumentParser(), ServeSubcommand()
serve = command.subparser_init(parser.add_subparsers(dest="subparser"))


def _parse(words):
    with redirect_stderr(StringIO()) as complaint:
        try:
            arguments = parser.parse_args(words)
        except SystemExit:
            raise ValueError(complaint.getvalue().splitlines()[-1]) from None
    command.validate(arguments)
    arguments.model = arguments.model_tag
    return arguments


def _config(words):
    return AsyncEngineArgs.from_cli_args(_parse(words)).create_engine_config()


def parse(words):
    return vars(_parse(words))


def workers(words):
    """How the config that vLLM builds from these words lays the model out."""
    plan = _config(words).parallel_config
    sizes = (plan.tensor_parallel_size, plan.pipeline_parallel_size, plan.data_parallel_size)
    return [*sizes, plan.distributed_executor_backend]


def flags():
    """Return whether each flag is a switch. argparse has no public way to list its actions."""
    switches = (argparse.BooleanOptionalAction, argparse._StoreTrueAction)
    return {action.dest: isinstance(action, switches) for action in serve._actions}


def variables():
    return list(envs.environment_variables)


def ignored_fields(path, body):
    request = TypeAdapter(REQUESTS[path]).validate_python(body)
    if hasattr(request, "to_sampling_params"):
        request.to_sampling_params(request.max_tokens or 100, {})
    return list(request.model_extra)


def metrics_page(words):
    PrometheusStatLogger(_config(words))
    return generate_latest().decode()


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"value": globals()[name](*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer, default=str), file=answers)
