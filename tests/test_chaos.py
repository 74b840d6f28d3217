from chaos import chaos


def test_a_run_survives_being_killed(tmp_path, server):
    """`make chaos` does the same fifty times."""
    assert len(list(chaos(tmp_path, server, kills=2))) == 2
