"""GPU and TPU kernels on plain arrays. Internal: users reach them through `backend`."""
