"""The names and positions that are stored or sent, apart from the Python names that hold them.

Stored data and other services depend on each of these, so one changes only with a migration. When a
Python field is renamed, only its Python name changes here. `docs/formats.md` lists all of them,
and says how to add one.
"""

# The queues of chores and of cells. `queues.py` makes their full names.

REPORT_CHORE, QUESTION_CHORE, FORWARD_CHORE = "report", "ask", "forward"
NUDGE_CHORE, TICKET_CHORE, SWEEP_CHORE, OBITUARY_CHORE = "nudge", "ticket", "sweep", "obituary"
DEPARTURE_CHORE, VACANCY_CHORE = "departure", "vacancy"
LINE_CELL, BLOCKED_CELL, TENANT_CELL, MAILBOX_CELL = "line", "blocked", "tenant", "mailbox"
WORKERS_CELL, COUNTS_CELL, MINIMUMS_CELL = "consuming", "counted", "declared"
SCHEDULES_CELL, ON_DEAD_CELL, SIGNED_OUT_CELL = "scheduled", "on-dead", "signed-out"
PAUSES_CELL, LIMITS_CELL, KEYS_CELL = "paused", "limited", "keys"
ORDERED_CELL, SIGNING_CELL = "ordered", "signing"

# The names of parts, or how they begin.

SENT_PART, SAVED_PART, RESULT_PART = "sent", "saved", "result"
CHUNK_PART = "chunk:"
POOLED_PART, USER_PART, PIN_PART = "shared:", "user:", "pin:"
MEMBER_PART, POOL_PART = "member:", "pool:"
HOLDER_PART, HOLDS_PART, HOLDS_MARK, ANSWER_PART = "holder:", "holds:", "holds", "answer:"
CHILD_PART, LABEL_PART = "child:", "label:"
DAMAGED_PART = "damaged:"
SIGNAL_PART, SET_ASIDE_PART, PROMPT_PART = "signal:", "aside:", "prompt:"
STOP_PART = "stop"
EVENTS_PART = "events:"
PAGE_PART = "page:"
JOURNAL_PART, DETAILS_PART, VALUE_PART = "-journal:", "-details:", "-value:"
JOINED_MARK, JOINED_PART, JOINED_DETAILS_PART = "-joined", "-joined:", "-joined-details:"
ARCHIVE_PART = "-archive:"
"""These seven follow the execution's kind."""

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

FORMAT_KEY = "format"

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
    "root": "root",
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
    "margin": "margin",
    "has_progress": "has_progress",
    "verdicts": "verdicts",
    "signature": "signature",
}
RECEIPT_STATUSES = {"suspended": "waiting", "cancelled": "discarded"}
"""What a receipt calls these. Its other fields tell them apart."""
SIGNALS_KEY, CANCEL_KEY = "signals", "cancel"
"""In an envelope's `requests`, and in a receipt's `verdicts`."""
SIGNAL_COPY, PROMPT_COPY = "signal", "prompt"
"""What a copy in the transit is called, besides a sent state and a result."""
ENVELOPE_PURPOSE, RECEIPT_PURPOSE, CHECKPOINT_PURPOSE = "envelope", "receipt", "checkpoint"
"""What a signature says that it is for."""

# The arrays, each as the Python field at each position.

REFERENCE = ("sha256", "size", "version")
"""A checkpoint in an envelope or a receipt, whose own signature covers it."""
SIGNAL = ("name", "token", "at", "data", "is_json", "answers")
PROMPT = ("value", "type_name", "json_schema", "type_path")
WAIT = (
    *("name", "kind", "since", "until", "prompt", "set_aside", "problem"),
    *("channel", "prefix", "children", "ended", "fails_fast", "timeout"),
    *("tokens", "rank", "wake_at"),
)
USAGE = ("quota", "calls", "tokens", "recent", "holders", "held_until", "served")
WINDOW = ("log", "debt", "debt_at")
