from queue_service.engines.http.server_queue import Line

MANY = 100


def queue_of(count, first_output=0.1):
    queue = Line()
    queue.begin(queue.join(0), first_output)
    return queue, [queue.join(10) for _ in range(count)]


def test_attempts_wait_once_they_are_silent_for_longer_than_usual():
    queue, tickets = queue_of(5, first_output=3)
    assert (queue.overdue(MANY, 16), queue.overdue(MANY, 17)) == (0, 5)
    queue.leave(tickets[2])
    assert queue.overdue(MANY, 17) == 4


def test_one_that_was_overtaken_is_slow_and_not_waiting():
    queue, tickets = queue_of(5)
    queue.begin(tickets[3], 10.1)
    assert queue.overdue(MANY, 60) == len(queue) == 1


def test_a_standing_queue_never_comes_to_look_normal():
    queue, tickets = queue_of(2)
    queue.overdue(MANY, 10)
    for now in range(15, 500, 5):
        tickets.append(queue.join(now))
        queue.begin(tickets.pop(0), now)
    assert queue.overdue(MANY, now + 2) == 2


def test_the_estimate_leaves_sixteen_in_flight():
    queue, _ = queue_of(15)
    assert [queue.overdue(in_flight, 60) for in_flight in (15, 16, 20)] == [0, 0, 4]


def test_one_quick_answer_does_not_make_a_slow_server_look_full():
    queue, _ = queue_of(0)
    for now in range(10, 200, 6):
        queue.overdue(18, now)
        queue.begin(queue.join(now), now + 6)
    queue.begin(queue.join(300), 300.1)
    for _ in range(50):
        queue.join(400)
    assert (queue.overdue(MANY, 410), queue.overdue(MANY, 420)) == (0, 50)
