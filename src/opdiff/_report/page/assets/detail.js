// The open op: its figures, and each side's tensors, arguments and stack.

const METRICS = {
  ...ERRORS,
  max_abs_error: "Largest absolute error",
  max_rel_error: "Largest relative error",
  max_ulps: "Largest error in ULPs",
  cosine: "1 − cosine",
};
const MOST_OPERANDS = 24;

class Detail {
  constructor(explorer) {
    this.explorer = explorer;
    this.holder = byId("detail");
    this.holder.tabIndex = 0;
  }

  show(ops, row) {
    this.ops = ops;
    const side = ops.sideOf(row);
    const source = side.sources[side.site[row]] ?? -1;
    const where = [
      ops.text("module", row),
      `step ${ops.step[row]}`,
      ops.text("phase", row),
      ops.repeats[row] < 0 ? ops.text("status", row) : ops.verdict(row),
    ];
    const findings = ops.findings.filter((finding) => [row, ops.repeats[row]].includes(finding.row));
    const hadFocus = this.holder.contains(document.activeElement);
    this.holder.replaceChildren(
      element("h2", {}, element("code", {}, ops.name(row))),
      element("p", { class: "quiet" }, where.filter(Boolean).join(" · ")),
      ...findings.map(({ number }) => {
        const text = number ? `Read finding ${number + 1}` : "Read the culprit's finding";
        return element(
          "p",
          {},
          link(text, () => showFinding(number)),
        );
      }),
      source < 0
        ? ""
        : element(
            "code",
            { class: "line" },
            element("b", {}, side.place(source)),
            element("br", {}),
            ops.texts[side.code[source]],
          ),
      this.figures(row),
      ...ops.sides
        .toReversed()
        .filter((each) => each.has(row))
        .flatMap((each) => this.ofSide(each, row)),
    );
    this.holder.scrollTop = 0;
    if (hadFocus) this.holder.focus({ preventScroll: true });
  }

  figures(row) {
    const ops = this.ops;
    const entries = Object.entries(METRICS).map(([name, title]) => [title, figure(ops[name][row])]);
    if (ops.share_off[row] >= 0) entries.push(["Elements off", percent(ops.share_off[row])]);
    for (const [kind, title] of [
      ["nans", "NaNs"],
      ["infinities", "Infinities"],
    ]) {
      const counts = [ops[`reference_${kind}`][row], ops[`candidate_${kind}`][row]];
      if (counts.some(Boolean))
        entries.push([`${title}, reference / candidate`, counts.map(grouped).join(" / ")]);
    }
    const known = entries.filter(([, text]) => text);
    return element(
      "dl",
      {},
      ...known.flatMap(([title, text]) => [element("dt", {}, title), element("dd", {}, text)]),
    );
  }

  ofSide(side, row) {
    const texts = this.ops.texts;
    const name = [texts[side.name[row]], texts[side.overload[row]]].filter(Boolean).join(".");
    const whose = this.ops.sides.length > 1 ? `${side.title}, op` : "Op";
    const first = side.firstOperand(row);
    const lines = [
      ...this.operands(side, "in", first, side.inputs[row]),
      ...this.operands(side, "out", first + side.inputs[row], side.outputs[row]),
    ];
    if (side.arguments[row])
      lines.push(element("li", {}, element("code", {}, texts[side.arguments[row]])));
    if (side.forward[row] >= 0)
      lines.push(element("li", {}, this.jump(side, side.forward[row], "Backward of op")));
    const frames = side.frames(row).map((frame) => {
      const place = element(
        "span",
        {},
        `${side.place(frame)} `,
        element("i", {}, texts[side.function[frame]]),
      );
      const kind = side.role[frame] === LIBRARY ? "library" : undefined;
      return element("li", { class: kind }, place, element("code", {}, texts[side.code[frame]]));
    });
    const stack = element("ol", { class: "stack" }, ...frames);
    return [
      element("h3", {}, `${whose} ${side.index[row]}: ${name}`),
      element("ol", { class: "stack" }, ...lines),
      frames.length
        ? element("details", {}, element("summary", {}, "Stack, innermost first"), stack)
        : "",
    ];
  }

  operands(side, kind, first, count) {
    const lines = [];
    for (let at = first; at < first + Math.min(count, MOST_OPERANDS); at++) {
      const text = `${this.ops.texts[side.tensor[at]]} ${this.ops.texts[side.label[at]]}`;
      const origin =
        kind === "in" && side.writer[at] >= 0 && this.jump(side, side.writer[at], "from op");
      lines.push(element("li", {}, element("span", {}, kind), element("code", {}, text), origin));
    }
    if (count > MOST_OPERANDS)
      lines.push(element("li", {}, `and ${grouped(count - MOST_OPERANDS)} more`));
    return lines;
  }

  // A view has no row to jump to.
  jump(side, index, opening) {
    const row = side.index.indexOf(index);
    const text = `${opening} ${index}`;
    return row < 0 ? element("span", {}, text) : link(text, () => this.explorer.open(row));
  }
}

function showFinding(number) {
  const card = byId(`finding-${number}`);
  card.open = true;
  card.tabIndex = -1;
  card.focus({ preventScroll: true });
  card.scrollIntoView();
}
