from garner_ray.stages.images.throughput import Throughput, describe_throughput, split_wait


def test_waits_are_shared_among_their_causes():
    timings = Throughput()
    # The encoder works from 0 to 4 and from 9 to 10. The second batch is ready at 8, after 3 s of reading in 4.
    for idle_since, started_at, ended_at, decoded_at in ((0, 0, 4, -1), (4, 9, 10, 8)):
        batch = {"decoded_at": decoded_at, "reading_s": 3, "decoding_s": 1, "count": 250, "encoder": "a"}
        times = {"started_at": started_at, "ended_at": ended_at}
        timings.add(batch | times | split_wait(idle_since, started_at, batch))
    assert describe_throughput(timings.summary()) == (
        "50 photos a second; the encoders waited 50% of the time: "
        "30% for reading photos, 10% for decoding, 10% for Ray to hand a batch over"
    )
