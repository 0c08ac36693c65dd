"""The route reference is generated from the OpenAPI document, so that must describe everything."""

from queue_service.api.app import create_app
from queue_service.settings import Settings
from queue_service.settings.live import LiveSettings


def test_every_route_and_parameter_is_described():
    for path, operations in create_app(LiveSettings(Settings())).openapi()["paths"].items():
        for operation in operations.values():
            assert 0 < len(operation["summary"]) <= 50, path
            assert operation["description"], path
            assert len(operation["tags"]) == 1, path
            for parameter in operation.get("parameters", ()):
                assert parameter.get("description"), (path, parameter["name"])
