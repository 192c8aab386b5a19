"""Finds the agents that an OpenAI agent's run can come to, and makes steps of their callbacks.

What cannot be recorded is refused here, before the first call.
"""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from agents import (
    Agent,
    AgentHooks,
    AsyncComputer,
    Computer,
    ComputerTool,
    Handoff,
    InputGuardrail,
    InputGuardrailResult,
    OutputGuardrail,
    OutputGuardrailResult,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunState,
    ToolInputGuardrail,
    ToolOutputGuardrail,
)
from agents.sandbox import SandboxAgent
from agents.sandbox.capabilities import Memory

from handoff_mq.errors import ConfigError
from handoff_mq.integrations.openai_agents import tools
from handoff_mq.integrations.openai_agents.filters import hook_filters
from handoff_mq.integrations.openai_agents.running import (
    AgentRun,
    argument,
    entered,
    hook,
    hook_sdk,
)
from handoff_mq.integrations.runs import resolved


def install() -> None:
    parameters = "starting_agent", "input", "context", "run_config", "hooks", "session"
    hook_sdk(Runner, "run", _run, *parameters)
    hook_sdk(Runner, "run_streamed", _run_streamed, *parameters)
    hook_sdk(Agent, "get_all_tools", _tools)
    hook_sdk(Agent, "get_system_prompt", partial(_prompt, "instructions"))
    hook_sdk(Agent, "get_prompt", partial(_prompt, "prompt"))
    for kind in (InputGuardrail, OutputGuardrail, ToolInputGuardrail, ToolOutputGuardrail):
        hook_sdk(kind, "run", _guardrail)


async def _run(run: AgentRun, call: partial[Any]) -> Any:
    with entered(run if _is_expected(run, call) else None):
        return await call()


def _run_streamed(run: AgentRun, call: partial[Any]) -> Any:
    with entered(run if (is_ours := _is_expected(run, call)) else None):
        result = call()
    if is_ours and run.prefix:
        result.stream_events = partial(_new_events, run, result.stream_events)
    return result


async def _new_events(run: AgentRun, events: Any) -> AsyncIterator[Any]:
    """Leaves out the events of recorded calls, which `as_tool(on_stream=)` has already had."""
    async for event in events():
        if not run.is_replaying:
            yield event


def _is_expected(run: AgentRun, call: partial[Any]) -> bool:
    """Whether the SDK is starting the run that we expect. If so, its parts are hooked."""
    if (agent := argument(call, "starting_agent")) is not run.expected:
        return False
    input, context = argument(call, "input"), argument(call, "context")
    if context is None and isinstance(input, RunState):
        context = input._context
    run.context = context.context if isinstance(context, RunContextWrapper) else context
    run.expected, run.session = None, argument(call, "session")
    run.config = argument(call, "run_config")
    _hook_hooks(argument(call, "hooks"), RunHooks, "hooks")
    hook_filters(run.config)
    hook_agents(run, agent, run.config, set())
    return True


def hook_agents(run: AgentRun, agent: Any, config: RunConfig | None, seen: set[int]) -> None:
    """Hooks this agent, and all that it can hand off to or use as tools."""
    if id(agent) in seen:
        return
    seen.add(id(agent))
    _require_recordable(agent, config)
    run.effects.add_agent(agent)
    hook(agent, "get_all_tools", _tools)  # a subclass may have its own of these three
    hook(agent, "get_system_prompt", lambda run, call: run.read("instructions", call))
    hook(agent, "get_prompt", lambda run, call: run.read("prompt", call))
    hook(agent, "tool_use_behavior", _tool_use_behavior)
    _hook_hooks(agent.hooks, AgentHooks, "agent-hooks")
    for server in agent.mcp_servers:
        hook(server, "list_tools", _list_tools)
    for tool in agent.tools:
        tools.hook_tool(tool)
        if inner := getattr(tool, "_agent_instance", None):
            hook_agents(run, inner, tool._resolve_agent_tool_run_config(config), seen)
    for target in agent.handoffs:
        if isinstance(target, Handoff):
            hook(target, "is_enabled", partial(tools.is_enabled, target.tool_name))
            hook(target, "on_invoke_handoff", partial(_hand_off, target))
            hook_filters(target)
        hook_agents(run, _agent_of(target), config, seen)


def _agent_of(target: Any) -> Any:
    if not isinstance(target, Handoff):
        return target
    return target._agent_ref and target._agent_ref()


def _require_recordable(agent: Any, config: RunConfig | None) -> None:
    def refuse(what: str, advice: str) -> None:
        raise ConfigError(f"the agent {agent.name!r} cannot be recorded: {what}; {advice}")

    for target in agent.handoffs:
        if _agent_of(target) is None:
            refuse(
                f"a replay could not tell which agent its Handoff {target.tool_name!r} chose",
                "make it with handoff(agent, on_handoff=..., is_enabled=...)",
            )
    for tool in agent.tools:
        if isinstance(tool, ComputerTool) and not isinstance(
            tool.computer, Computer | AsyncComputer
        ):
            refuse(
                "its ComputerTool makes a computer for each run, so a replay would get a blank one",
                "give it a Computer that outlives the handler",
            )
    if isinstance(agent, SandboxAgent):
        if config and config.sandbox and config.sandbox.session is None:
            refuse(
                "a SandboxAgent's workspace ends with its run, so a replay would get a blank one",
                "pass SandboxRunConfig(session=...) with a session that outlives the handler",
            )
        if any(isinstance(one, Memory) and one.generate for one in agent.capabilities):
            refuse(
                "its Memory capability calls models after the run has ended",
                "use Memory(generate=None), and generate memories in a step",
            )


async def _tools(run: AgentRun, call: partial[Any]) -> Any:
    """Hooks the agent again before each model call: it may have changed, or be a clone."""
    if isinstance(agent := next(iter(call.args), None), Agent):
        hook_agents(run, agent, run.config, set())
    run.tools = await call()
    for tool in run.tools:
        tools.hook_tool(tool)
    return run.tools


def _list_tools(run: AgentRun, call: partial[Any]) -> Any:
    return run.read(f"mcp-{getattr(call.args[0], 'name', '')}/tools", call)


async def _prompt(field: str, run: AgentRun, call: partial[Any]) -> Any:
    is_dynamic = callable(getattr(call.args[0], field))
    return await (run.read(field, call) if is_dynamic else call())


def _tool_use_behavior(run: AgentRun, call: partial[Any]) -> Any:
    return run.step(run.in_turn("tool_use_behavior"), call, is_pure=True)


async def _hand_off(handoff: Any, run: AgentRun, call: partial[Any]) -> Any:
    agent = _agent_of(handoff)

    async def invoke() -> None:
        if await resolved(call()) is not agent:
            raise ConfigError(
                f"the Handoff {handoff.tool_name!r} has chosen another agent than {agent.name!r}, "
                "which a replay could not; give each agent a handoff, and choose with is_enabled"
            )

    await run.step(run.in_turn(handoff.tool_name), invoke)
    return agent


async def _guardrail(run: AgentRun, call: partial[Any]) -> Any:
    guardrail = call.args[0]
    name = f"guardrail-{guardrail.get_name()}"
    if isinstance(guardrail, ToolInputGuardrail | ToolOutputGuardrail):
        data = argument(call, "data")
        name, watching = f"{name}-{data.context.tool_call_id}", {"output": vars(data).get("output")}
        return await run.step(name, call, is_pure=True, watching=watching)

    async def check() -> Any:
        return (await call()).output

    watching = {"output": argument(call, "agent_output"), "input": argument(call, "input")}
    output = await run.step(name, check, is_pure=True, watching=watching)
    if isinstance(guardrail, InputGuardrail):
        return InputGuardrailResult(guardrail, output)
    judged = {name: argument(call, name) for name in ("agent", "agent_output")}
    return OutputGuardrailResult(guardrail=guardrail, output=output, **judged)


def _hook_hooks(hooks: Any, base: Any, label: str) -> None:
    """Hooks those lifecycle methods that the application has overridden."""
    base = getattr(base, "__origin__", base)
    for name in dir(base) if hooks else ():
        method = getattr(hooks, name, None)
        if name.startswith("on_") and getattr(method, "__func__", None) is not getattr(base, name):
            hook(hooks, name, partial(_lifecycle, f"{label}/{name}"))


async def _lifecycle(what: str, run: AgentRun, call: partial[Any]) -> None:
    given = (*call.args, *call.keywords.values())
    call_id = next((one.tool_call_id for one in given if hasattr(one, "tool_call_id")), None)

    async def invoke() -> None:
        await resolved(call())

    # Its last argument is what it is told of: the model's input or reply, or an output.
    watching = {} if isinstance(given[0], RunContextWrapper) else {"self": given[0]}
    if what.endswith(("_end", "on_llm_start")):
        watching["subject"] = given[-1]
    name = run.in_turn(f"{what}-{call_id}" if call_id else what)
    await run.step(name, invoke, may_set_up=True, is_pure=True, watching=watching)
