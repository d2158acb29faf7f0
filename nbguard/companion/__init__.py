"""The process that outlives the kernel: it drains stderr, polls NVML, and records the death."""
