from collections import Counter

from mindspeed_rl_port.weights.deliveries import Wanted, in_rounds


def test_all_holders_send_at_once_and_none_goes_past_the_limit():
    """Two replicas of four ranks hold eight experts each, which go to 32 other ranks."""
    wanted = [Wanted([10], [(expert // 8, 4 + expert // 8)], [8 + expert]) for expert in range(32)]
    rounds = in_rounds(wanted, limit=25)
    assert sorted(each[:2] for deliveries in rounds for each in deliveries) == [(n, 8 + n) for n in range(32)]
    assert [Counter(each.senders[0] for each in deliveries) for deliveries in rounds] == [
        dict.fromkeys(range(8), 2)
    ] * 2


def test_a_receiver_is_its_own_sender_and_a_delivery_over_the_limit_goes_alone():
    wanted = [Wanted([30, 30], [(0, 2), (1,)], [2])] * 2
    assert in_rounds(wanted, limit=25) == [[(0, 2, [2, 1])], [(1, 2, [2, 1])]]
