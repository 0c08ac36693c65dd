import subprocess
import sys

from queue_service.tools.local import ports


def choice_of_another_process(preferred):
    code = f"from {ports.__name__} import free_port; print(free_port({preferred}))"
    return int(subprocess.check_output([sys.executable, "-c", code]))


def test_a_port_is_reserved_until_the_process_that_chose_it_ends():
    ours = ports.free_port()
    assert ports.free_port(ours) != ours
    theirs = choice_of_another_process(ours)
    assert theirs != ours
    assert ports.free_port(theirs) == theirs
