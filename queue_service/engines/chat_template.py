"""A `prompt_format` as a chat template, which vLLM and transformers both take."""

from string import Formatter

from queue_service.settings.prompt_format import PromptFormat

# The settings' text enters only as string literals, and a request's only as values.
_PROGRAM = """\
{%- set given = messages | selectattr('role', 'eq', 'system') | list -%}
{%- if given | length > 1 -%}
{{- raise_exception('This model takes one system message at most.') -}}
{%- endif -%}
{%- set first = given[0]['content'] if given else default -%}
{%- set pending = namespace(system='') -%}
{%- if system_in_user and (given or first or always) -%}
{%- set pending.system = as_system(first) -%}
{%- elif first or always -%}
{{- as_system(first | trim if strip else first) -}}
{%- endif -%}
{%- for message in messages if message['role'] != 'system' -%}
{%- set text = message['content'] or '' -%}
{%- set text = text | trim if strip else text -%}
{%- if message['role'] == 'user' -%}
{{- as_user(text, pending.system) -}}
{%- set pending.system = '' -%}
{%- elif message['role'] == 'assistant' -%}
{{- as_assistant(text) -}}
{%- else -%}
{{- raise_exception('This model takes only system, user and assistant messages.') -}}
{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- trailing -}}{%- endif -%}"""


def chat_template(form: PromptFormat) -> str:
    values = {
        "default": form.default_system_message,
        "trailing": form.trailing_assistant,
        "system_in_user": form.system_in_user,
        "always": form.add_system_tags_even_if_message_is_empty,
        "strip": form.strip_whitespace,
    }
    lines = [f"{{%- set {name} = {value!a} -%}}" for name, value in values.items()]
    lines += [_macro(role, getattr(form, role)) for role in ("system", "user", "assistant")]
    return "\n".join([*lines, _PROGRAM])


def _macro(role: str, pattern: str) -> str:
    pieces = (p for text, field, *_ in Formatter().parse(pattern) for p in (ascii(text), field))
    header = f"{{%- macro as_{role}(instruction, system='') -%}}"
    return header + "{{- " + " ~ ".join(filter(None, pieces)) + " -}}{%- endmacro -%}"
