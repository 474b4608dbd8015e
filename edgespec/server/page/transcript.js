// The messages of the conversation that is shown. It follows a reply's end, until the reader scrolls away.

import { byId } from "./dom.js";
import { announce } from "./notices.js";
import { QuestionView } from "./question_view.js";
import { ReplyView, endingOf } from "./reply_view.js";

const NEAR = 40; // pixels from the end that still count as being there

const [scroller, list, toEnd] = ["scroller", "messages", "to-end"].map(byId);
let [conversation, actions, views] = [null, null, []];
let [isFollowing, lastTop, frame, writing] = [true, 0, 0, null];

/** `given` has the actions that the views of the messages call. */
export function showTranscript(shown, given) {
  conversation?.removeEventListener("change", update);
  conversation?.removeEventListener("progress", progress);
  if (shown !== conversation) follow();
  [conversation, actions, views, writing] = [shown, given, [], null];
  conversation.addEventListener("change", update);
  conversation.addEventListener("progress", progress);
  list.replaceChildren();
  update();
}

export function editLast() {
  if (!conversation.running) views.findLast((view) => view instanceof QuestionView)?.edit();
}

export function focusVersionsOf(message) {
  views
    .find((view) => view.message === message)
    .versions.element.querySelector("button:enabled")
    .focus();
}

export function follow() {
  isFollowing = true;
  keepUp();
}

function update() {
  const { path, running, chat } = conversation;
  const changed = views.findIndex((view, index) => view.message !== path[index]);
  for (const view of changed < 0 ? [] : views.splice(changed)) view.element.remove();
  for (const message of path.slice(views.length)) {
    const View = message.role === "user" ? QuestionView : ReplyView;
    views.push(new View(conversation, message, actions, byId("guesses").checked));
    list.append(views.at(-1).element);
  }
  for (const view of views) view.update();
  byId("welcome").hidden = path.length > 0;
  byId("system-shown").hidden = !chat.settings.system?.trim();
  byId("system-shown").lastChild.textContent = chat.settings.system ?? "";
  // A screen reader gets each reply once, when it is whole.
  if (writing && !running) announce(`${writing.answer.element.innerText} ${endingOf(writing.message)}`);
  writing = running && views.find((view) => view.message === running.message);
}

/** At most once for each frame, however fast the tokens come. */
function progress() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    writing?.progress();
  });
}

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

function keepUp() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  toEnd.hidden = distanceToEnd() <= NEAR;
}

const sizes = new ResizeObserver(keepUp);
sizes.observe(scroller);
sizes.observe(byId("transcript"));
scroller.addEventListener("scroll", () => {
  if (scroller.scrollTop < lastTop && distanceToEnd() > 1) isFollowing = false;
  else if (distanceToEnd() <= NEAR) isFollowing = true;
  lastTop = scroller.scrollTop;
  toEnd.hidden = isFollowing || distanceToEnd() <= NEAR;
});
// Whoever unfolds the reasoning of a finished reply wants to read it from its start.
scroller.addEventListener("click", (event) => {
  if (event.target.matches("summary") && !conversation.running) isFollowing = false;
});
toEnd.addEventListener("click", follow);
