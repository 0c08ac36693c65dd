"""A platform that lets vLLM's server, scheduler and cache manager run with no device code.

It is not vLLM's CPU platform, whose worker pins threads and memory and fills the RAM with a cache.
"""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class NoDevicePlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "no device"
    device_type = "cpu"
    dist_backend = "gloo"
    # On Ray, its workers take declared GPUs.
    ray_device_key = "GPU"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        worker = "PacedWorker" if "step_seconds" in vllm_config.additional_config else "Worker"
        vllm_config.parallel_config.worker_cls = f"no_device_worker.{worker}"
        vllm_config.parallel_config.numa_bind = False

    @classmethod
    def get_device_name(cls, device_id=0):
        return cls.device_name

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @property
    def supported_dtypes(self):
        return [torch.float32]
