"""One generation request, from its parsed form to its last frame."""

from headrace.contracts.errors import GenerationError, HeadraceError
from headrace.dialects.call import Answer, Framing
from headrace.dialects.routing import Dialect
from headrace.text.transcript import Choice, Transcript
from headrace.worker.frames import FromWorker
from headrace.worker.reply import Reply

_WORKER_LOST = GenerationError("The worker stopped before the answer was complete.")


class Job:
    """The status waits for the first token, so that a failure before it gets its true one."""

    def __init__(self, dialect: Dialect, answer: Answer, transcript: Transcript) -> None:
        self.transcript = transcript
        self._dialect = dialect
        self._answer = answer
        self._reply = Reply(transcript.request.id)

    def advance(self, choice: Choice) -> list[FromWorker]:
        """The frames that follow from the change just recorded in `choice`."""
        answer, reply, is_finished = self._answer, self._reply, self.transcript.is_finished
        if answer.framing is Framing.JSON:
            return (
                reply.whole(200, answer.framing.value, answer.ending(self.transcript)) + self.end()
                if is_finished
                else []
            )
        data = answer.progress(choice) + (answer.ending(self.transcript) if is_finished else b"")
        head = [] if reply.is_open else reply.open_stream(answer.framing.value, self._error_event(_WORKER_LOST))
        return head + reply.write(data) + (self.end() if is_finished else [])

    def fail(self, error: HeadraceError) -> list[FromWorker]:
        reply = self._reply
        return (
            reply.write(self._error_event(error)) if reply.is_open else refusal(reply, self._dialect, error)
        ) + self.end()

    def end(self) -> list[FromWorker]:
        transcript = self.transcript
        num_cached_tokens = sum(samples[0].num_cached_tokens for samples in transcript.by_prompt())
        return self._reply.end(transcript.num_prompt_tokens, num_cached_tokens, transcript.num_generated_tokens)

    def _error_event(self, error: HeadraceError) -> bytes:
        return self._answer.framing.frame(self._dialect.describe_error(error)[1])


def refusal(reply: Reply, dialect: Dialect, error: HeadraceError) -> list[FromWorker]:
    status, body = dialect.describe_error(error)
    return reply.whole(status, Framing.JSON.value, Framing.JSON.frame(body))
