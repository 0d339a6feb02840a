"""Decodes a recording that a client has sent."""

import io
from collections.abc import Iterator
from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.turns import checkpoint

MAX_SECONDS = 4 * 3600
# FFmpeg also reads playlists, which would make it open the files and URLs that they name.
_OPTIONS = {"format_whitelist": "wav,w64,mp3,aac,mov,matroska,flac,ogg,aiff,caf,amr,mpeg", "protocol_whitelist": "none"}
_LEAST_RATE = 1000  # Samples a second. Resampling from less would make a few bytes into very many.


def decode_audio(data: bytes, rate: int, field: str, max_seconds: int = MAX_SECONDS) -> Iterator[NDArray[np.float32]]:
    """Yields the samples of its first track, mixed to one channel, a little at a time."""
    too_long = InvalidRequestError(f"The recording is longer than the limit of {max_seconds} seconds.", field)
    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio or container.streams.audio[0].rate < _LEAST_RATE:
                raise InvalidRequestError(f"`{field}` has no sound track.", field)
            if (container.duration or 0) > max_seconds * av.time_base and _is_honest(container):
                raise too_long
            num_samples = 0
            for samples in _resampled(container, rate):
                checkpoint()
                if (num_samples := num_samples + len(samples)) > max_seconds * rate:
                    raise too_long
                yield np.nan_to_num(samples).clip(-1, 1)
    except (av.FFmpegError, ValueError, AttributeError) as error:
        message = f"`{field}` is damaged, or is no recording in WAV, MP3, M4A, WebM, FLAC, Ogg or the like."
        raise InvalidRequestError(message, field) from error


def _is_honest(container: av.container.InputContainer) -> bool:
    """A WAV file that was written to a pipe claims the largest length."""
    return container.format.name != "wav"


def _resampled(container: av.container.InputContainer, rate: int) -> Iterator[NDArray[np.float32]]:
    resampler = av.AudioResampler("flt", "mono", rate)
    for frame in chain(container.decode(audio=0), [None]):  # None flushes it.
        yield from (part.to_ndarray()[0] for part in resampler.resample(frame))
