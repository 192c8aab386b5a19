"""The names and positions that are stored or sent, apart from the Python names that hold them.

Released processes and stored data depend on each stored name, so none may ever change. When a
Python field is renamed, only its Python name changes here. Kinds, statuses and reasons are the
values of the enums in `status.py`. `docs/formats.md` lists all of them, and says how to add one.
"""

# A queue's name is <phase>/<kind>/<status>/<channel>/<lane>.

LIVE, DEAD, DONE = "live", "dead", "done"
PHASES = {"dead": DEAD, "delivered": DONE, "completed": DONE, "discarded": DONE, "cancelled": DONE}
"""The phase of each status that is not live."""

CANCELLING = "cancelling"
"""Stands for the status of a running execution that has been told to stop."""
STAND_IN_STATUSES = {"suspended": "waiting", CANCELLING: "running", "cancelled": "discarded"}
"""The first release stops at a status that it does not know, but ignores how a phase ends. So
these are stored as <phase>:<status>/<kind>/<stand-in>/<channel>/<lane>."""

# A record that has a `Place` is stored as live:<place>/<kind>/<status>/<channel>/<lane>.

VERSION_LANE = "v{version}"
ABILITY_LANE = "v{abilities}_{version:010}"
"""The first release gives all that follows the `v` to `int`, and so sees a huge version."""
ALONE_SUFFIX = "-alone"
REMOTE_LANE = "remote"
REPORT_LANE, QUESTION_LANE, FORWARD_LANE, NUDGE_LANE = "report", "ask", "forward", "nudge"
LINE_LANE, BLOCKED_LANE, DEPARTURE_LANE = "line", "blocked", "departure"
TENANT_LANE, VACANCY_LANE, TICKET_LANE = "tenant", "vacancy", "ticket"
FOLLOW_UP_LANES = (
    *(REPORT_LANE, QUESTION_LANE, FORWARD_LANE, NUDGE_LANE),
    *(LINE_LANE, BLOCKED_LANE, TENANT_LANE, DEPARTURE_LANE, VACANCY_LANE, TICKET_LANE),
)
FOLLOW_UP_STATUS = "pending"
MAILBOX_STATUS, MAILBOX_LANE, SWEEP_LANE = "delivered", "mailbox", "sweep"
COUNTS_BOARD, MINIMUMS_BOARD = "counted", "declared"
SCHEDULES_BOARD, ON_DEAD_BOARD, SIGNED_OUT_BOARD = "scheduled", "on-dead", "signed-out"
PAUSES_BOARD, LIMITS_BOARD, KEYS_BOARD = "paused", "limited", "keys"
ORDERED_BOARD, SIGNING_BOARD = "ordered", "signing"
OBITUARY_BOARD = "died-"
"""A hash of the channel follows."""

WAITS_ABILITY, TURNS_ABILITY, ORDER_ABILITY, PAYLOADS_ABILITY = 1, 2, 4, 8
ABILITIES = WAITS_ABILITY | TURNS_ABILITY | ORDER_ABILITY | PAYLOADS_ABILITY
"""The abilities that this release has, one bit each."""
FENCE, FENCEABLE_VERSIONS = 10**9, 10**8
"""What is added to the schema version in a fenced envelope, and which versions leave room for it.
The first release then accepts the handoff, and leaves it waiting for a newer worker."""

# The names of parts, or how they begin.

SENT_PART, SAVED_PART, RESULT_PART = "sent", "saved", "result"
CHUNK_PART = "chunk:"
POOLED_PART, USER_PART, PIN_PART = "shared:", "user:", "pin:"
MEMBER_PART, POOL_PART = "member:", "pool:"
HOLDER_PART, HOLDS_PART, HOLDS_MARK, ANSWER_PART = "holder:", "holds:", "holds", "answer:"
CHILD_PART = "child:"
DAMAGED_PART = "damaged:"
SIGNAL_PART, SET_ASIDE_PART, PROMPT_PART = "signal:", "aside:", "prompt:"
STOP_PART = "stop"
EVENTS_PART = "events:"
PAGE_PART = "page:"
JOURNAL_PART, DETAILS_PART, VALUE_PART = "-journal:", "-details:", "-value:"
JOINED_MARK, JOINED_PART, JOINED_DETAILS_PART = "-joined", "-joined:", "-joined-details:"
"""These six follow the execution's kind."""

# The keys of a journal entry's details.

MADE_BY_KEY, ERROR_KEY, CHANGES_KEY = "made_by", "error", "changes"
WAIT_KEY, VALUE_KEY = "wait", "value"
DETAILS = {
    "code": "code_version",
    "inside": "inside",
    "took": "took_ms",
    "lead": "lead_ms",
    "thread": "is_from_a_thread",
    "loose": "is_loose",
    "late": "is_late",
    "decision": "is_decision",
    "patch": "is_patch",
    "stands": "stands",
    "cancelled": "is_cut_off",
    "timeout": "timeout",
    "deadlines": "deadlines",
    "undo": "undo",
    "tries": "max_attempts",
    "uuids": "uuids",
    "aliases": "aliases",
    "joined": "is_joined",
}
"""Those that are stored as they are, each with its Python field."""

# The maps, each as {stored key: Python field}, in the order of writing.

ENVELOPE_KEY, REASON_KEY, FORMAT_KEY = "envelope", "reason", "format"

DELIVERY = {
    "sink": "sink",
    "stray": "is_quarantined",
    "reason": "reason",
    "detail": "detail",
    "history": "history",
    "attempts": "attempts",
    "failures": "failures",
    "lapses": "lapses",
    "questions": "questions",
    "retention": "retention",
    "message_id": "message_id",
    "calling": "calling",
    "exports": "exports",
    "senders": "senders",
}
EXECUTION = {
    "reason": "reason",
    "detail": "detail",
    "history": "history",
    "created_at": "created_at",
    "started_at": "started_at",
    "ended_attempts": "ended_attempts",
    "failures": "failures",
    "lapses": "lapses",
    "refreshes": "refreshes",
    "needs_refresh": "needs_refresh",
    "refreshed": "refreshed",
    "checkpoints": "checkpoints",
    "position": "position",
    "entries": "entries",
    "result": "result",
    "result_error": "result_error",
    "reports": "reports",
    "revision": "revision",
    "remote": "remote",
    "remote_generation": "remote_generation",
}

# The first release takes any other key in those two maps for damage, and overwrites the record.
# It ignores what follows the map, so a new field goes in a second map, the trailer.
DELIVERY_TRAILER = {"postponements": "postponements"}
EXECUTION_TRAILER = {
    "waits": "waits",
    "suspended_at": "suspended_at",
    "cancel": "cancel",
    "stream": "stream",
    "starts": "starts",
    "postponements": "postponements",
    "counted": "is_counted",
    "idle": "is_idle",
    "awaited": "awaited",
    "tidy": "is_tidy",
    "undos": "undos",
    "ending": "ending",
    "failed_step": "failed_step",
    "reruns": "reruns",
    "by_name": "by_name_until",
    "least_version": "least_version",
    "arguments": "arguments",
}

MAILBOX = {
    "unanswered": "unanswered",
    "cancel": "cancel",
    "cancel_won": "has_cancel_won",
    "stops": "stops_chain",
}

LINE = {
    "front": "front",
    "first_page": "first_page",
    "end_page": "end_page",
    "back": "back",
    "moved_at": "moved_at",
    "replaced": "replaced",
    "running": "running",
}

FIRST_REASONS = frozenset(
    {
        "expired",
        "oversize",
        "checksum_mismatch",
        "checkpoint_missing",
        "undecodable",
        "schema_mismatch",
        "bad_signature",
        "key_conflict",
        "rejected",
        "handler_failed",
        "crash_loop",
        "step_unknown",
        "hop_limit",
        "too_old",
    }
)
"""The reasons that the first release knows. Any other goes in the trailer."""
STAND_IN_REASON = "rejected"
"""What the first map says while the trailer holds the reason."""

ENVELOPE_REQUIRED = {
    "id": "id",
    "channel": "channel",
    "key": "key",
    "checkpoint": "checkpoint",
    "sent_at": "sent_at",
}
ENVELOPE_OPTIONAL = {
    "deadline": "deadline",
    "generation": "generation",
    "refreshable": "refreshable",
    "ttl": "ttl",
    "delay": "delay",
    "parent": "parent",
    "hops": "hops",
    "trail": "trail",
    "headers": "headers",
    "trace": "trace",
    "sender": "sender",
    "asked": "is_asked",
    "order": "order",
    "replaces": "replaces",
    "holds": "holds",
    "tenant": "tenant",
    "subject": "subject",
    "encrypted": "key_id",
    "fenced": "is_fenced",
    "requests": "requests",
    "signature": "signature",
}
RECEIPT_REQUIRED = {"id": "id", "sha256": "sha256", "status": "status"}
RECEIPT_OPTIONAL = {
    "generation": "generation",
    "revision": "revision",
    "attempts": "attempts",
    "reason": "reason",
    "detail": "detail",
    "result": "result",
    "result_error": "result_error",
    "answers": "answers",
    "suspended_at": "suspended_at",
    "waits": "waits",
    "verdicts": "verdicts",
    "signature": "signature",
}
SIGNALS_KEY, CANCEL_KEY = "signals", "cancel"
"""In an envelope's `requests`, and in a receipt's `verdicts`."""
SIGNAL_COPY, PROMPT_COPY = "signal", "prompt"
"""What a copy in the transit is called, besides a sent state and a result."""
ENVELOPE_PURPOSE, RECEIPT_PURPOSE, CHECKPOINT_PURPOSE = "envelope", "receipt", "checkpoint"
"""What a signature says that it is for."""

# The arrays, each as the Python field at each position.

REFERENCE = ("sha256", "size", "version")
"""A checkpoint in an envelope or a receipt, whose own signature covers it."""
CHECKPOINT = ("sha256", "size", "version", "signature")
EVENT = ("at", "what", "detail")
SAVED = ("number", "checkpoint", "at", "position")
CANCEL = ("reason", "replaced")
ENDING = ("status", "reason", "detail", "spared")
SIGNAL = ("name", "token", "at", "data", "is_json", "answers")
PROMPT = ("value", "type_name", "json_schema", "type_path")
WAIT = (
    *("name", "kind", "since", "until", "prompt", "set_aside", "problem"),
    *("channel", "prefix", "children", "ended", "fails_fast", "timeout"),
    *("tokens", "rank", "wake_at"),
)
STREAM = ("batches", "events", "size", "unsettled")
USAGE = ("quota", "calls", "tokens", "recent", "holders", "held_until", "served")
WINDOW = ("log", "debt", "debt_at")
