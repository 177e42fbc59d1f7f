// A table that sorts, searches and pages by itself, so that only one page is ever in the document.

import { Widget, h, patch } from "./dom.js";
import { number } from "./format.js";

const collator = new Intl.Collator(undefined, { numeric: true });

/**
 * A column is `{title, cell(row), numeric, wide, sort(row)}`. The options are `empty` (a text),
 * `pageSize`, `search(row)` (the text to look in) and `total` (if there are more than these rows).
 */
export function table(rows, columns, options = {}) {
  return h("data-table", { data: { rows, columns: columns.filter(Boolean), ...options } });
}

function compare(a, b) {
  return typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
}

class DataTable extends Widget {
  page = 0;
  sortedBy = null;
  direction = 1;
  sought = "";

  change(state) {
    Object.assign(this, { page: 0 }, state);
    this.draw();
  }

  draw() {
    const { columns, search, empty = "None", pageSize = 50 } = this.data;
    const rows = this.arrangedRows();
    this.page = Math.max(0, Math.min(this.page, Math.ceil(rows.length / pageSize) - 1));
    const first = this.page * pageSize;
    const shown = rows.slice(first, first + pageSize);
    const cells = (row) =>
      columns.map((c) => h("td", { class: classOf(c), onpointerenter: showIfCut }, c.cell(row)));
    const headings = columns.map((column) => this.heading(column));
    const lines = shown.map((row) => h("tr", {}, cells(row)));
    const grid = h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, lines));
    patch(this, [
      search && (this.data.rows.length > 10 || this.sought) && this.searchBox(),
      h("div", { class: "scroll" }, rows.length ? grid : h("p", { class: "empty" }, empty)),
      this.footer(first, shown.length, rows.length),
    ]);
  }

  arrangedRows() {
    let { rows, columns, search } = this.data;
    if (search && this.sought) {
      rows = rows.filter((row) => search(row).toLowerCase().includes(this.sought));
    }
    const key = columns.find((column) => column.title === this.sortedBy)?.sort;
    if (!key) return rows;
    const isMissing = (row) => key(row) == null || Number.isNaN(key(row));
    return rows.toSorted(
      (a, b) => isMissing(a) - isMissing(b) || this.direction * compare(key(a), key(b)),
    );
  }

  heading(column) {
    const { title, sort } = column;
    const isSorted = this.sortedBy === title;
    const order = isSorted && (this.direction > 0 ? "ascending" : "descending");
    const onclick = () =>
      this.change({ sortedBy: title, direction: isSorted ? -this.direction : 1 });
    const label = sort ? h("button", { onclick }, title) : title;
    return h("th", { class: classOf(column), "aria-sort": order }, label);
  }

  searchBox() {
    const oninput = ({ target }) => this.change({ sought: target.value.trim().toLowerCase() });
    const words = { placeholder: "Search", "aria-label": "Search", "data-key": "search" };
    return h("input", { type: "search", oninput, ...words });
  }

  footer(first, shown, count) {
    const { rows, total = 0 } = this.data;
    if (shown === count && total <= rows.length) return null;
    const turn = (text, step, disabled) =>
      h("button", { disabled, onclick: () => this.change({ page: this.page + step }) }, text);
    const more = total > rows.length ? ", and there are more" : "";
    return h(
      "footer",
      {},
      h(
        "span",
        {},
        `${number(first + Math.min(shown, 1))}–${number(first + shown)} of ${number(count)}${more}`,
      ),
      turn("Previous", -1, first === 0),
      turn("Next", 1, first + shown >= count),
    );
  }
}

function showIfCut({ target }) {
  target.title = target.scrollWidth > target.clientWidth ? target.textContent : "";
}

function classOf({ numeric, wide }) {
  return numeric ? "numeric" : wide && "wide";
}

customElements.define("data-table", DataTable);
