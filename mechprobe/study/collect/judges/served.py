"""A judge behind an OpenAI-compatible server. Each reply is stored as it arrives, so no request is repeated."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import openai

from mechprobe.errors import MechprobeError
from mechprobe.progress import Task
from mechprobe.runs.scheduler import Scheduler
from mechprobe.runs.tasks import Arrays, decode_json, define_computation, encode_json
from mechprobe.study.collect.judges.rubric import MIN_VALID_PROBABILITY, SCORES
from mechprobe.study.config.judges import Judge
from mechprobe.study.config.personas import READER

type Distribution = dict[str, float]

_TIMEOUT_SECONDS = 120
_MAX_RETRIES = 4
_TOP_TOKEN_COUNT = 20  # the most that OpenAI and vLLM return by default
_MAX_REPLY_TOKENS = 6
_MIN_CONTINUED_PROBABILITY = 0.002  # of a number's first digits; less likely ones are dropped, to save their requests
_KEPT_HEADERS = {"accept", "content-type", "user-agent"}
_VLLM_CONTINUATION = {"continue_final_message": True, "add_generation_prompt": False}
_NUMBER = re.compile(r"\s*([0-9]+)(?![0-9/]|[.,][0-9])")
_CONTINUES_NUMBER = re.compile(r"[0-9/]")


class Reply(NamedTuple):
    text: str  # the first tokens of the greedy reply
    first_tokens: Distribution  # the likeliest ones; empty if the server has no log-probabilities


class ServedJudge:
    def __init__(self, name: str, judge: Judge, scheduler: Scheduler, *, may_request: bool = True) -> None:
        """Without `may_request`, only stored replies are used."""
        self._name, self._judge, self._scheduler, self._may_request = name, judge, scheduler, may_request
        self._client = openai.OpenAI(
            base_url=judge.base_url,
            api_key="unused",
            timeout=openai.Timeout(_TIMEOUT_SECONDS, connect=5),
            max_retries=_MAX_RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def close(self) -> None:
        self._client.close()

    def read_distributions(self, texts: Sequence[str]) -> list[Distribution]:
        """Return the probability of each reply to each of `texts`: its first word, or for a rubric its number."""
        read = self._read_number if self._judge.rubric else self._read_word
        distinct = list(dict.fromkeys(texts))
        distributions = {}
        with Task(f"judge {self._name}", len(distinct)) as task, ThreadPoolExecutor(self._judge.concurrency) as pool:
            for text, distribution in zip(distinct, pool.map(read, distinct), strict=True):
                distributions[text] = distribution
                task.step(1)
        return [distributions[text] for text in texts]

    def _read_word(self, text: str) -> Distribution:
        reply = self._get_reply(text, "")
        return reply.first_tokens or {reply.text: 1.0}

    def _read_number(self, text: str) -> Distribution:
        """Where the server's probabilities cannot be completed to whole numbers, the greedy reply has them all."""
        reply = self._get_reply(text, "")
        greedy = match[1] if (match := _NUMBER.match(reply.text)) else None
        numbers = _sum_probabilities((token.strip(), value) for token, value in reply.first_tokens.items())
        if greedy is None and reply.text.strip()[:1].isdigit():  # on another scale, such as 0.85 or 8/10
            return {}
        if sum(numbers.get(number, 0) for number in SCORES) < MIN_VALID_PROBABILITY:
            return {greedy: 1.0} if greedy and not numbers else {}
        is_split = all(len(number) == 1 for number in numbers.keys() & SCORES)
        return (self._complete_digits(text, numbers, greedy) if is_split else numbers) or {greedy or "": 1.0}

    def _complete_digits(self, text: str, prefixes: Distribution, greedy: str | None) -> Distribution | None:
        """Continue each likely prefix that a digit may follow. Return None if the server does not continue turns."""
        pending, numbers = list(prefixes.items()), []
        while pending:
            prefix, probability = pending.pop()
            if not (prefix in SCORES and f"{prefix}0" in SCORES):
                numbers.append((prefix, probability))
            elif probability >= _MIN_CONTINUED_PROBABILITY:
                if not (tokens := self._get_reply(text, prefix).first_tokens):
                    return None
                suffixes = {token: value for token, value in tokens.items() if _CONTINUES_NUMBER.match(token)}
                likeliest = max(tokens, key=tokens.__getitem__)
                if (
                    greedy
                    and greedy.startswith(prefix)
                    and greedy[len(prefix) :][:1] != likeliest * (likeliest in suffixes)
                ):
                    return None
                pending += [(prefix + suffix, probability * value) for suffix, value in suffixes.items()]
                numbers.append((prefix, probability * max(0.0, 1 - sum(suffixes.values()))))
        return _sum_probabilities(numbers)

    def _get_reply(self, text: str, prefix: str) -> Reply:
        inputs = {"base_url": self._judge.base_url, "model": self._judge.model, "text": text, "prefix": prefix}
        task = fetch_reply.create_task("judges", READER, **inputs)
        return Reply(*decode_json(self._scheduler.call_once(task, self._request_reply)["reply"]))

    def _request_reply(self, text: str, prefix: str) -> Reply:
        """The reply is empty if the server's filter refuses `text`, or if the server cannot continue `prefix`."""
        if not self._may_request:
            raise MechprobeError(
                f"This run has the judge {self._name!r} from an earlier command, and extending it would send text to "
                f"{self._judge.base_url}. Name that judge in the study again, or use a new directory with --reuse."
            )
        api_key = self._judge.get_api_key()
        # The client adds headers from OPENAI_* variables, which are not meant for whichever server a study names.
        headers: dict[str, Any] = {
            name: openai.omit for name in self._client.default_headers if name.lower() not in _KEPT_HEADERS
        }
        messages: Any = [{"role": "user", "content": text}, *[{"role": "assistant", "content": prefix}] * bool(prefix)]
        try:
            completion = self._client.chat.completions.create(
                model=str(self._judge.model),
                messages=messages,
                temperature=0,
                max_tokens=1 if prefix else _MAX_REPLY_TOKENS,
                logprobs=True,
                top_logprobs=_TOP_TOKEN_COUNT,
                extra_headers=headers | {"Authorization": f"Bearer {api_key}" if api_key else openai.omit},
                extra_body=_VLLM_CONTINUATION if prefix else None,
            )
            return _parse_choice(completion.choices[0], is_continuation=bool(prefix))
        except (openai.APIError, ValueError, AttributeError, TypeError, IndexError) as error:
            if isinstance(error, openai.BadRequestError) and (prefix or error.code == "content_filter"):
                return Reply("", {})
            reason = str(error) if isinstance(error, openai.APIError) else "Its reply is not a chat completion."
            raise MechprobeError(
                f"The judge {self._name!r} failed at {self._judge.base_url}: "
                f"{reason.replace(api_key, '[key]') if api_key else reason:.300} "
                "The replies so far are stored; repeat the command to resume."
            ) from None


@define_computation(version=1)
def fetch_reply(request: Callable[[str, str], Reply], base_url: str, model: str, text: str, prefix: str) -> Arrays:
    """`base_url` and `model` only enter the task's key."""
    return {"reply": encode_json(request(text, prefix))}


def _parse_choice(choice: Any, *, is_continuation: bool) -> Reply:
    if choice.finish_reason == "content_filter":
        return Reply("", {})
    steps = (choice.logprobs and choice.logprobs.content) or []
    step = next((step for step in steps if is_continuation or step.token.strip()), None)  # after any leading space
    candidates = (step and step.top_logprobs) or []
    return Reply(
        choice.message.content or "", _sum_probabilities((own.token, math.exp(own.logprob)) for own in candidates)
    )


def _sum_probabilities(pairs: Iterable[tuple[str, float]]) -> Distribution:
    sums = defaultdict[str, float](float)
    for reply, probability in pairs:
        sums[reply] += probability
    return dict(sums)
