"""The settings reference is generated from the docstring below each field."""

from docs.tools.reference import field_descriptions, sections, user_fields
from queue_service.settings import Settings
from queue_service.settings.engines import SimulatedArgs


def test_every_setting_has_a_description():
    missing = [
        f"{path}.{name}"
        for path, section in sections(Settings)
        for name in user_fields(section)
        if not field_descriptions(section).get(name)
    ]
    assert not missing


def test_settings_for_tests_are_left_out_of_the_reference():
    hidden = SimulatedArgs.model_fields.keys() - user_fields(SimulatedArgs).keys()
    assert hidden == {"faults", "server", "trace_folder"}
