from npu_forward.runtime.cache.pages import MAX_ROWS
from npu_forward.runtime.models.decoder.mixer import Chunk


def logits_in_random_passes(forward, prompts, random):
    """For each prompt, {position: logits} of some positions and its last, from shared passes of random chunks."""
    caches = [forward.new_cache() for _ in prompts]
    found = [{} for _ in prompts]
    while unfinished := [index for index, prompt in enumerate(prompts) if caches[index].position < len(prompt)]:
        chunks, places, room = [], [], MAX_ROWS
        for index in random.permutation(unfinished):
            start = caches[index].position
            tokens = prompts[index][start : start + min(random.choice([1, 1, 2, 7, 16, 17, 33, 129]), room)]
            end = start + len(tokens)
            if tokens:
                wanted = random.randint(end == len(prompts[index]), len(tokens) + 1)
                chunks.append(Chunk(tokens, caches[index], wanted))
                places += [(index, position) for position in range(end - wanted, end)]
                room -= len(tokens)
        for (index, position), row in zip(places, forward.run(chunks), strict=True):
            found[index][position] = row.copy()
    for cache in caches:
        cache.release()
    return found
