"""Finds out what is wrong. Internal.

- With a result: `comparison`, over `trace`, `keep_fp32` and `differences`.
- With the drivers: `checkup` and `advice`, over `installation` and `probes`.
- With the kernels on a device: `selftest`, over `fixture`, `cases`, `series` and `graph_builder`, which tests share.

The last two ask their questions in child processes, through `isolation`.
"""
