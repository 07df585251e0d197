"""GPU kernels on plain arrays. Internal: users reach them through `backend`."""
