from queue_service.engines.http.server_queue import ServerQueue

MANY = 100


def queue_of(count, first_output=0.1):
    queue = ServerQueue()
    queue.mark_started(queue.add(0), first_output)
    return queue, [queue.add(10) for _ in range(count)]


def test_attempts_wait_once_they_are_silent_for_longer_than_usual():
    queue, tickets = queue_of(5, first_output=3)
    assert (queue.count_waiting(MANY, 16), queue.count_waiting(MANY, 17)) == (0, 5)
    queue.remove(tickets[2])
    assert queue.count_waiting(MANY, 17) == 4


def test_one_that_was_overtaken_is_slow_and_not_waiting():
    queue, tickets = queue_of(5)
    queue.mark_started(tickets[3], 10.1)
    assert queue.count_waiting(MANY, 60) == len(queue) == 1


def test_a_standing_queue_never_comes_to_look_normal():
    queue, tickets = queue_of(2)
    queue.count_waiting(MANY, 10)
    for now in range(15, 500, 5):
        tickets.append(queue.add(now))
        queue.mark_started(tickets.pop(0), now)
    assert queue.count_waiting(MANY, now + 2) == 2


def test_the_estimate_leaves_sixteen_in_flight():
    queue, _ = queue_of(15)
    assert [queue.count_waiting(in_flight, 60) for in_flight in (15, 16, 20)] == [0, 0, 4]


def test_one_quick_answer_does_not_make_a_slow_server_look_full():
    queue, _ = queue_of(0)
    for now in range(10, 200, 6):
        queue.count_waiting(18, now)
        queue.mark_started(queue.add(now), now + 6)
    queue.mark_started(queue.add(300), 300.1)
    for _ in range(50):
        queue.add(400)
    assert (queue.count_waiting(MANY, 410), queue.count_waiting(MANY, 420)) == (0, 50)
