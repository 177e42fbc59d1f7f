// A log that stays at its end as it grows, unless the reader has scrolled up.

import { Widget, h } from "./dom.js";
import { plain } from "./parts.js";

const MOST_CHARACTERS = 300_000;

export function log(text) {
  return h("log-view", { data: { text }, tabindex: 0 });
}

/** Follows the text frames of a WebSocket, from near the log's end. */
export function liveLog(path) {
  return h("log-view", { data: { path }, tabindex: 0 });
}

/** What a terminal would show: a progress bar leaves only its last state. */
function rendered(text) {
  const lines = plain(text).split("\n");
  return lines.map((line) => line.slice(line.lastIndexOf("\r", line.length - 2) + 1)).join("\n");
}

class LogView extends Widget {
  text = "";
  socket = null;
  frame = 0;

  disconnectedCallback() {
    this.socket?.close();
  }

  draw() {
    if (!this.data.path) this.show(this.data.text);
    else this.socket ??= this.follow();
  }

  follow() {
    const url = new URL(`${this.data.path}?last=${MOST_CHARACTERS}`, location);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url);
    let text = "";
    socket.onmessage = ({ data }) => {
      text = (text + data).slice(-MOST_CHARACTERS);
      this.frame ||= setTimeout(() => ((this.frame = 0), this.show(text)), 100);
    };
    // After a broken connection, the next `draw` begins anew.
    socket.onclose = ({ code }) => code !== 1000 && (this.socket = null);
    return socket;
  }

  show(text) {
    if (text === this.text) return;
    const isAtEnd = this.scrollHeight - this.scrollTop - this.clientHeight < 24;
    const [before, after] = [this.textContent, rendered(text)];
    // Appending keeps the reader's selection.
    if (before && after.startsWith(before)) this.firstChild.appendData(after.slice(before.length));
    else this.textContent = after;
    this.text = text;
    if (isAtEnd) this.scrollTop = this.scrollHeight;
  }
}

customElements.define("log-view", LogView);
