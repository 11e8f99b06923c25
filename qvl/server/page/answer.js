// Fills in an answer as its chunks come.
//
// Its `state` goes from "running" to "finished", "stopped" by the user, "incomplete" after a failure, or "refused".
// Until its first word, one that is asked for again has the `earlier` answer, which is shown and sent in its place.

import * as server from "./server.js";
import { saidIn } from "./store.js";

const MS_BETWEEN_RENDERINGS = 150;

export function newAnswer(replaced) {
  const earlier = replaced?.text ? replaced : replaced?.earlier;
  return { state: "running", text: "", reasoning: "", note: "Waiting for the server…", warnings: [], earlier };
}

function figures(timings, firstTokenMs) {
  const seconds = (ms) => `${(ms / 1000).toFixed(1)} s`;
  const rate = (perSecond) => (perSecond ? ` at ${perSecond.toFixed(1)}/s` : "");
  const cached = timings.cache_n ? ` (${timings.cache_n} more cached)` : "";
  return [
    firstTokenMs && `first token ${seconds(firstTokenMs)}`,
    timings.encode_ms && `pictures ${seconds(timings.encode_ms)}`,
    `prompt ${timings.prompt_n} tokens${rate(timings.prompt_per_second)}${cached}`,
    `answer ${timings.predicted_n} tokens${rate(timings.predicted_per_second)}`,
  ].filter(Boolean).join(" · ");
}

const CUT_OFF = {
  loop: "The answer was stopped because it repeated itself.",
  context: "The answer was cut off because this chat is full. Start a new chat.",
  length: "The answer was cut off at its length limit.",
};

// Boxes are about the latest message that has files, and the server names their picture only if that has one.
async function setDrawing(answer, marks, chat) {
  if (marks[0].picture === null) {
    return answer.warnings.push("The boxes are not drawn, because the answer does not say on which picture they are.");
  }
  const { files } = chat.turns.findLast((turn) => turn.files.length && saidIn(turn).state !== "refused");
  const use = files.find(({ id }) => chat.files.get(id)?.kind === "image");
  const { preview, size } = use ? await server.chosenPages(chat.files.get(use.id), use.pages) : {};
  if (preview) answer.drawing = { marks, preview, size };
}

// If the server cannot render the Markdown, the answer is shown as plain text.
export async function render(answer, signal) {
  answer.html = answer.text && (await server.htmlOf(answer.text, signal).catch(() => ""));
}

// Asks for the answer of the chat's last turn. `changed` is called whenever there is more to show.
export async function receive(chat, signal, changed) {
  const { answer } = chat.turns.at(-1);
  const began = performance.now();
  let firstTokenMs = 0;
  let rendering = null;
  let state = "finished";
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve)); // the server may hang

  async function keepRendering() {
    for (let rendered = ""; rendered !== answer.text; ) {
      rendered = answer.text;
      await render(answer, signal);
      changed();
      await new Promise((resolve) => setTimeout(resolve, MS_BETWEEN_RENDERINGS));
    }
    rendering = null;
  }

  try {
    for await (const { choices: [choice], prompt_progress, timings, warnings = [] } of server.chunksOf(chat.messages, signal)) {
      const { content = "", reasoning_content = "" } = choice.delta;
      if (prompt_progress) {
        const { total, cache, processed } = prompt_progress;
        answer.read = (processed - cache) / Math.max(total - cache, 1);
        answer.note = `Reading… ${Math.floor(100 * answer.read)}%`;
      }
      if (content || reasoning_content) {
        firstTokenMs ||= performance.now() - began;
        answer.text += content;
        answer.reasoning += reasoning_content;
        answer.note = content ? "Writing…" : "Thinking…";
      }
      if (content) {
        delete answer.earlier;
        rendering ??= keepRendering();
      }
      if (timings) {
        answer.note = figures(timings, firstTokenMs);
        const cutOff = CUT_OFF[choice.finish_cause ?? choice.finish_reason];
        answer.warnings = [cutOff, ...warnings.map(server.withoutFlags)].filter(Boolean);
      }
      const marks = [...(choice.boxes ?? []), ...(choice.points ?? [])];
      if (marks.length) await Promise.race([setDrawing(answer, marks, chat), stopped]);
      changed();
    }
  } catch (error) {
    const wasRefused = error instanceof server.Refusal && !firstTokenMs;
    state = signal.aborted ? "stopped" : wasRefused ? "refused" : "incomplete";
    answer.note = signal.aborted ? "" : error.message;
  }
  await rendering;
  answer.state = state;
}
