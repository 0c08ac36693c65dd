"""The entry point of a vLLM platform with no accelerator. vLLM calls it while it is imported."""


def register():
    return "no_device_platform.NoDevicePlatform"
