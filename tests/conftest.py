import pytest

pytest.register_assert_rewrite("launch")


@pytest.fixture
def job(tmp_path):
    """Four steps of a tiny Llama, in the test's own folder. An epoch has three."""
    # Imported here, since transformers takes seconds to load and not every test file needs it.
    from launch import Job
    from tiny import save_inputs

    save_inputs(tmp_path)
    return Job(tmp_path)
