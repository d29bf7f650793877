from ductile.transport.group import _FRAME_BYTES

# As JSON, a string is two bytes longer.
TEXTS = ["x" * length for length in range(_FRAME_BYTES - 4, _FRAME_BYTES + 2)]


def gather_each(group):
    return [group.gather(text if group.rank else None) for text in TEXTS]


def test_messages_around_the_size_of_one_frame_arrive_whole(ranks):
    assert ranks.run(2, gather_each) == [[[None, text] for text in TEXTS]] * 2
