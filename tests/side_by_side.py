"""A pytest plugin that lets cases share a machine. pyproject.toml loads it, and so does .ci/acceptance."""

import os
import tempfile

import pytest

MPI_ENV = {
    # Open MPI refuses root and more ranks than cores. Version 5 reads the PRTE_ names, and other MPIs ignore them all.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # Each start would spend time probing for fabrics.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    # Every mpirun would bind its ranks to the same first cores, and a rank that waits would spin there.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
# Each worker that needs one of these would make its own, so the cases that use one go to the same worker.
COSTLY_FIXTURES = ["slurm_daemons", "archive", "mock_driver"]
# A worker takes about a gigabyte, and its case may start eight ranks.
MAX_WORKERS = 8


def pytest_configure(config):
    # An mpirun that ends removes the user's folder of sessions, and one that is just starting in it then fails.
    sessions = tempfile.TemporaryDirectory(prefix="mpi-", ignore_cleanup_errors=True)
    config.add_cleanup(sessions.cleanup)
    os.environ.update(MPI_ENV, OMPI_MCA_orte_tmpdir_base=sessions.name, PRTE_MCA_prte_tmpdir_base=sessions.name)
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many cases only wait, for Slurm or for a timeout."""
    return min(len(os.sched_getaffinity(0)) + 1, MAX_WORKERS)


# Before xdist's own hook, which reads the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name in COSTLY_FIXTURES:
            if name in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group(name))
