"""Whether this machine's torch can train on its GPUs."""


def gpu_problems(several_workers: bool) -> list[str]:
    import torch
    from torch import distributed

    try:
        torch.ones(1, device="cuda").sum().item()
    except (RuntimeError, AssertionError) as error:
        return [f"torch can't use its GPUs ({str(error).strip().splitlines()[0]}). Check the driver and the image."]
    if several_workers and not distributed.is_nccl_available():
        return ["its torch was built without NCCL. Install PyPI's build."]
    return []
