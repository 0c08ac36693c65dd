"""Convert a model's `prompt_format` to a Jinja chat template for vLLM and transformers."""

from string import Formatter

from queue_service.settings.prompt_format import PromptFormat

# Text from the settings appears only in string literals, and text from a request only in variables,
# so neither can inject template code.
_TEMPLATE_BODY = """\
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


def chat_template(prompt_format: PromptFormat) -> str:
    values = {
        "default": prompt_format.default_system_message,
        "trailing": prompt_format.trailing_assistant,
        "system_in_user": prompt_format.system_in_user,
        "always": prompt_format.add_system_tags_even_if_message_is_empty,
        "strip": prompt_format.strip_whitespace,
    }
    lines = [f"{{%- set {name} = {value!a} -%}}" for name, value in values.items()]
    lines += [
        _macro(role, getattr(prompt_format, role)) for role in ("system", "user", "assistant")
    ]
    return "\n".join([*lines, _TEMPLATE_BODY])


def _macro(role: str, pattern: str) -> str:
    pieces = (p for text, field, *_ in Formatter().parse(pattern) for p in (ascii(text), field))
    header = f"{{%- macro as_{role}(instruction, system='') -%}}"
    return header + "{{- " + " ~ ".join(filter(None, pieces)) + " -}}{%- endmacro -%}"
