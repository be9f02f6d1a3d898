// Holds what the views share: the rank, the filters and the open op.

const SELECTIONS = {
  "All ops": () => true,
  "Not identical": (ops, row) => ops.text("status", row) !== "identical",
  Findings: (ops, row) => ops.cause[row] > 0,
  "Over budget": (ops, row) => ops.own_error[row] > ops.budget[row],
  "NaN or infinity": (ops, row) =>
    ops.relative_l2[row] === Infinity ||
    ops.own_error[row] === Infinity ||
    ops.reference_nans[row] +
      ops.candidate_nans[row] +
      ops.reference_infinities[row] +
      ops.candidate_infinities[row] >
      0,
  Unpaired: (ops, row) => ops.sides.some((side) => !side.has(row)),
  "Not compared": (ops, row) => ops.text("status", row).startsWith("not compared"),
};

class Explorer {
  constructor() {
    this.plot = new Plot(this);
    this.tree = new Tree(this);
    this.table = new Table(this);
    this.detail = new Detail(this);
    byId("only").append(...Object.keys(SELECTIONS).map((name) => new Option(name)));
    for (const id of ["only", "search"]) byId(id).addEventListener("input", () => this.filter());
    byId("rank")?.addEventListener("change", (event) => this.load(+event.target.value));
    byId("scope").addEventListener("click", () => {
      this.scopeTo(null);
      byId("search").focus();
    });
    const enterTable = () => {
      if (this.table.listed.length) this.open(this.table.listed[0]);
      byId("table").focus();
    };
    onKeys(byId("search"), { Enter: enterTable, ArrowDown: enterTable });
    for (const button of document.querySelectorAll("[data-locate]")) {
      button.addEventListener("click", () => this.locate(REPORT.findings[button.dataset.locate]));
    }
    document.addEventListener("keydown", (event) => {
      if (
        event.key !== "/" ||
        event.ctrlKey ||
        event.metaKey ||
        event.target.matches("input, select")
      )
        return;
      event.preventDefault();
      byId("search").focus();
    });
  }

  async load(part) {
    this.wanted = part;
    const ops = await loadOps(part);
    if (part !== this.wanted) return;
    if (byId("rank")) byId("rank").value = part;
    byId("waiting").textContent = "There are no ops to list.";
    byId("waiting").hidden = ops.length > 0;
    for (const card of byId("explorer").children)
      card.hidden = !ops.length && !(byId("rank") && card.id === "plot-card");
    byId("explorer").hidden = false;
    if (!ops.length) return;
    this.ops = ops;
    this.row = ops.findings[0]?.row ?? this.worstRow();
    for (const view of [this.plot, this.tree, this.table]) view.show(ops);
    this.scopeTo(null);
    this.tree.activate(this.tree.active);
    this.detail.show(ops, this.row);
  }

  worstRow() {
    const errors = this.ops.known.includes("budget") ? this.ops.share : this.ops.relative_l2;
    return errors.reduce((worst, error, row) => (error > (errors[worst] || 0) ? row : worst), 0);
  }

  open(row) {
    this.row = row;
    this.plot.reveal(row);
    this.table.reveal(row);
    this.detail.show(this.ops, row);
  }

  async locate({ part, row }) {
    if (part !== this.ops?.part) await this.load(part);
    byId("search").value = "";
    byId("only").selectedIndex = 0;
    this.scopeTo(null);
    this.open(row);
    byId("table").focus({ preventScroll: true });
    byId("explorer").scrollIntoView();
  }

  // Choosing the same module again lifts the filter.
  scopeTo(module) {
    this.scope = module === this.scope ? null : module;
    byId("scope").hidden = !this.scope;
    byId("scope").textContent = `In ${this.scope?.path} ✕`;
    this.tree.draw();
    this.filter();
  }

  filter() {
    const { ops, scope, tree } = this;
    const words = byId("search").value.normalize().toLowerCase().split(/\s+/).filter(Boolean);
    const selection = SELECTIONS[byId("only").value];
    const tests = [(row) => selection(ops, row), ...words.map((word) => ops.matching(word))];
    if (scope) {
      const inside = new Set(
        [...tree.leaves.values()].filter((leaf) => [...leaf.lineage()].includes(scope)),
      );
      tests.push((row) => inside.has(tree.moduleOf(row)));
    }
    this.passes = new Uint8Array(ops.length).map((_, row) => tests.every((test) => test(row)));
    this.table.list();
    this.plot.draw();
  }
}

async function start() {
  document.body.classList.add("scripted");
  theme.start();
  document.querySelectorAll(".heat").forEach(drawHeat);
  const first = document.querySelector("script[id^=part-]");
  byId("waiting").textContent = first
    ? "Loading the ops…"
    : "The ops are not listed, since the traces could not be read.";
  try {
    if (first) await new Explorer().load(+first.id.slice("part-".length));
  } catch (error) {
    byId("waiting").textContent =
      `The ops could not be shown (${error}). This page needs a browser from 2024 or later.`;
    byId("waiting").hidden = false;
    throw error;
  } finally {
    document.body.classList.add("ready");
  }
}

start();
