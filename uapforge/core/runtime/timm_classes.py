"""Recognises timm's classes without importing timm, which takes as long as torch and which many models never need."""


def is_timm_instance(module: object, class_name: str) -> bool:
    return any(each.__name__ == class_name and each.__module__.startswith("timm.") for each in type(module).__mro__)
