// Holds what the views share: the rank, the filters and the open op.

const SELECTIONS = {
  "All ops": () => true,
  "Not identical": (ops, row) => !ops.text("status", row).endsWith("identical") || ops.compiled[row] > 0,
  Findings: (ops, row) => ops.isBlamed(row),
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

// The controls that filter the ops, by their names in the URL.
const FILTERS = ["search", "only", "step", "phase"];

class Explorer {
  constructor(firstPart) {
    this.firstPart = firstPart;
    this.address = new Address(() => this.restore());
    this.plot = new Plot(this);
    this.tree = new Tree(this);
    this.table = new Table(this);
    this.detail = new Detail(this);
    byId("only").append(...Object.keys(SELECTIONS).map((name, at) => new Option(name, at ? name : "")));
    byId("phase").append(...PHASES.map((name) => new Option(name)));
    for (const id of FILTERS) {
      byId(id).addEventListener("input", () => {
        this.filter();
        this.remember(byId(id).matches("input") && id);
      });
    }
    byId("rank")?.addEventListener("change", async (event) => {
      await this.load(+event.target.value);
      this.remember();
    });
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
    this.part = part;
    if (!ops.length) return;
    this.ops = ops;
    this.row = this.firstRow();
    for (const view of [this.plot, this.tree, this.table]) view.show(ops);
    this.setScope(null);
    this.tree.activate(this.tree.active);
    this.detail.show(ops, this.row);
  }

  // The finding, or else the op that is furthest off.
  firstRow() {
    const { ops } = this;
    const name = ["compiled", "budget"].find((each) => ops.known.includes(each));
    const errors = name === "budget" ? ops.share : ops[name ?? "relative_l2"];
    const worse = (worst, error, row) => (error > (errors[worst] || 0) ? row : worst);
    return ops.findings[0]?.row ?? errors.reduce(worse, 0);
  }

  // Shows what the URL says. Whatever it names that this report lacks is ignored.
  async restore() {
    const state = this.address.read();
    const rank = [...(byId("rank")?.options ?? [])].find((option) => option.text === state.rank);
    const part = rank ? +rank.value : this.firstPart;
    this.wanted = part;
    if (part !== this.part) await this.load(part);
    if (part !== this.ops?.part) return;
    for (const id of FILTERS) {
      byId(id).value = state[id] ?? "";
      if (byId(id).selectedIndex < 0) byId(id).value = "";
    }
    this.setScope(this.tree.at(state.module));
    const side = state.side === "reference" ? this.ops.reference : this.ops.candidate;
    const row = /^\d+$/.test(state.op) && side ? side.index.indexOf(+state.op) : -1;
    this.show(row < 0 ? this.firstRow() : row);
  }

  remember(gesture) {
    const side = this.part === this.ops?.part ? this.ops.sideOf(this.row) : undefined;
    const state = {
      rank: byId("rank")?.selectedOptions[0].text,
      op: side?.index[this.row],
      side: side && side === this.ops.reference ? "reference" : "",
      module: this.scope?.address,
      ...Object.fromEntries(FILTERS.map((id) => [id, byId(id).value])),
    };
    this.address.write(state, gesture);
  }

  open(row, gesture) {
    this.show(row);
    this.remember(gesture);
  }

  show(row) {
    this.row = row;
    this.plot.reveal(row);
    this.table.reveal(row);
    this.detail.show(this.ops, row);
  }

  async locate({ part, row }) {
    if (part !== this.part) await this.load(part);
    for (const id of FILTERS) byId(id).value = "";
    this.setScope(null);
    this.open(row);
    byId("table").focus({ preventScroll: true });
    byId("explorer").scrollIntoView();
  }

  // Choosing the same module again lifts the filter.
  scopeTo(module) {
    this.setScope(module === this.scope ? null : module);
    this.remember();
  }

  setScope(module) {
    this.scope = module;
    byId("scope").hidden = !this.scope;
    byId("scope").textContent = `In ${this.scope?.path} ✕`;
    this.tree.draw();
    this.filter();
  }

  filter() {
    const { ops, scope, tree } = this;
    const words = byId("search").value.normalize().toLowerCase().split(/\s+/).filter(Boolean);
    for (const id of ["step", "phase"]) if (byId(id).value) words.push(`${id}:${byId(id).value}`);
    const selection = SELECTIONS[byId("only").value || "All ops"];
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
    if (first) await new Explorer(+first.id.slice("part-".length)).restore();
    if (first && location.hash) byId("explorer").scrollIntoView();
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
