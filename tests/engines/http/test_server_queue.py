from queue_service.engines.http.server_queue import Line

MANY = 100


def line_of(count, first_output=0.1):
    line = Line()
    line.begin(line.join(0), first_output)
    return line, [line.join(10) for _ in range(count)]


def test_attempts_wait_once_they_are_silent_for_longer_than_usual():
    line, tickets = line_of(5, first_output=3)
    assert (line.overdue(MANY, 16), line.overdue(MANY, 17)) == (0, 5)
    line.leave(tickets[2])
    assert line.overdue(MANY, 17) == 4


def test_one_that_was_overtaken_is_slow_and_not_waiting():
    line, tickets = line_of(5)
    line.begin(tickets[3], 10.1)
    assert line.overdue(MANY, 60) == len(line) == 1


def test_a_standing_queue_never_comes_to_look_normal():
    line, tickets = line_of(2)
    line.overdue(MANY, 10)
    for now in range(15, 500, 5):
        tickets.append(line.join(now))
        line.begin(tickets.pop(0), now)
    assert line.overdue(MANY, now + 2) == 2


def test_the_guess_leaves_sixteen_in_flight():
    line, _ = line_of(15)
    assert [line.overdue(in_flight, 60) for in_flight in (15, 16, 20)] == [0, 0, 4]


def test_one_quick_answer_does_not_make_a_slow_server_look_full():
    line, _ = line_of(0)
    for now in range(10, 200, 6):
        line.overdue(18, now)
        line.begin(line.join(now), now + 6)
    line.begin(line.join(300), 300.1)
    for _ in range(50):
        line.join(400)
    assert (line.overdue(MANY, 410), line.overdue(MANY, 420)) == (0, 50)
