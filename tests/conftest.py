import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already fill the cores
os.environ.setdefault("MPLBACKEND", "agg")

from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
