// Everything that the server or the model says goes into the page through textContent, never as markup.

const POLL_MS = 1000;
const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

let messages = [];
let answering = null; // the AbortController of the answer under way
let lastPoll = null;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error instanceof TypeError ? new Error("The server does not answer.") : error;
  });
  byId("unlock").hidden = response.status !== 401;
  if (response.status === 401) throw new Error("This server needs its API key.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The chat

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function describeSpeed({ timings, usage }) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const prompt = `prompt of ${count(usage.prompt_tokens)} (${count(cached)} cached) in ${count(timings.prompt_ms)} ms`;
  return `${timings.predicted_per_second.toFixed(1)} tokens/s · ${plural(usage.completion_tokens, "token")} · ${prompt}`;
}

function setAnswering(controller) {
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function ask(question) {
  const [turns, conversation] = [byId("turns"), messages];
  const [reasoning, content, speed] = ["reasoning", "content", "speed"].map((name) => element("div", "", name));
  const turn = element("div", "", "turn assistant");
  turn.append(reasoning, content, speed);
  turns.append(element("div", question, "turn user"), turn);
  turns.scrollTop = turns.scrollHeight;
  const asked = { role: "user", content: question };
  const request = { messages: [...conversation, asked], temperature: 0.6, stream: true, stream_options: { include_usage: true } };
  setAnswering(new AbortController());
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal: answering.signal });
    for await (const chunk of chunksOf(response)) {
      const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      reasoning.append(chunk.choices[0]?.delta.reasoning_content ?? "");
      content.append(chunk.choices[0]?.delta.content ?? "");
      if (chunk.usage) speed.textContent = describeSpeed(chunk);
      if (isAtEnd) turns.scrollTop = turns.scrollHeight;
    }
  } catch (error) {
    turn.append(error.name === "AbortError" ? element("div", "stopped", "speed") : element("div", error.message, "failure"));
  }
  if (content.textContent) conversation.push(asked, { role: "assistant", content: content.textContent });
  setAnswering(null);
}

// The scheduler

function bars(rows) {
  const largest = Math.max(...rows.map((row) => row.value));
  return rows.flatMap(({ label, value, text, route = "cpu" }) => {
    const bar = element("div", "", route === "cpu" ? "bar" : "bar device");
    bar.style.width = `${(100 * value) / largest}%`;
    return [element("span", label), bar, element("span", text)];
  });
}

function showNow({ engine, faults, context }) {
  const now = { at: performance.now(), tokens: engine.generated_tokens };
  const rate = lastPoll ? (1000 * Math.max(now.tokens - lastPoll.tokens, 0)) / (now.at - lastPoll.at) : 0;
  lastPoll = now;
  const megabytes = (pages) => count((pages * engine.page_bytes) / 2 ** 20);
  const facts = {
    "Running, waiting": `${engine.running}, ${engine.waiting}`,
    ...(context > 0 && {
      "Tokens/s, all requests": count(rate),
      "KV pool in use": `${megabytes(engine.used_pages)} of ${megabytes(engine.pool_pages)} MB`,
      "Prompt tokens from the cache": `${count(engine.cached_tokens)} of ${count(engine.prompt_tokens)}`,
      Preemptions: count(engine.preemptions),
    }),
    ...(faults > 0 && { "NPU faults": count(faults) }),
  };
  byId("now").replaceChildren(...Object.entries(facts).flatMap(([name, fact]) => [element("dt", name), element("dd", fact)]));
}

function costBar({ route, rows, ms, npu_share }) {
  const share = npu_share ? ` (${Math.round(100 * npu_share)}%)` : "";
  return { label: `${route}${share}, ${plural(rows, "row")}`, value: ms, text: `${ms.toFixed(3)} ms`, route };
}

function shapeCosts({ role, inputs, outputs, costs, last_plan }) {
  const table = element("div", "", "bars");
  table.append(...bars(costs.map(costBar)));
  const plan = last_plan ? `Last: ${plural(last_plan.rows, "row")} as ${last_plan.plan}` : "";
  return [element("h3", `${role}, ${inputs} × ${outputs}`), element("p", plan), table];
}

function showScheduler(picture) {
  showNow(picture);
  byId("model").textContent = picture.model;
  byId("backend").textContent = picture.status;
  byId("state").textContent = picture.engine.is_up ? "" : "The engine is restarting.";
  const routes = Object.entries(picture.launches).map(([route, value]) => ({ label: route, value, text: count(value), route }));
  byId("routes").replaceChildren(...bars(routes));
  const passes = Object.entries(picture.engine.decode_ms).map(([streams, ms]) => ({ label: plural(Number(streams), "stream"), value: ms, text: `${ms.toFixed(1)} ms` }));
  byId("passes").replaceChildren(...bars(passes));
  byId("passes-part").hidden = !passes.length;
  byId("shapes").replaceChildren(...picture.shapes.flatMap(shapeCosts));
  byId("shapes-part").hidden = !picture.shapes.length;
}

async function refresh() {
  try {
    showScheduler(await (await call("v1/scheduler")).json());
  } catch (error) {
    byId("state").textContent = error.message;
  }
}

async function poll() {
  if (!document.hidden && byId("unlock").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value.trim();
  if (!question || answering) return;
  byId("question").value = "";
  ask(question);
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => answering?.abort());
byId("clear").addEventListener("click", () => {
  answering?.abort();
  messages = [];
  byId("turns").replaceChildren();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  refresh();
});
poll();
