// The modules, each coloured by the largest error of any op inside it.

// Fixed, so that rounding noise never looks alarming.
const ERROR_SCALE = new HeatScale(1e-7, 1);
const SHARE_SCALE = new HeatScale(0.1, 10);

class Module {
  constructor(name, parent) {
    Object.assign(this, { name, parent, children: new Map(), largest: {} });
    this.depth = parent ? parent.depth + 1 : 0;
    this.path = this.depth > 2 ? `${parent.path}.${name}` : name;
    this.isOpen = this.depth < 2;
  }

  child(name) {
    if (!this.children.has(name)) this.children.set(name, new Module(name, this));
    return this.children.get(name);
  }

  // Itself, and all that it lies in.
  *lineage() {
    for (let module = this; module.parent; module = module.parent) yield module;
  }

  // From the top down, as `Tree.at` takes it.
  get address() {
    return [...this.lineage()].map((module) => module.name).reverse().join(".");
  }

  visible(found = []) {
    for (const child of this.children.values()) {
      found.push(child);
      if (child.isOpen) child.visible(found);
    }
    return found;
  }

  note(name, error) {
    if (error >= (this.largest[name] ?? 0)) this.largest[name] = error;
  }
}

class Tree {
  constructor(explorer) {
    this.explorer = explorer;
    this.holder = byId("tree");
    const move = (to) => () => this.activate(this.listed[to(this.listed.indexOf(this.active))]);
    const choose = () => explorer.scopeTo(this.active);
    onKeys(this.holder, {
      ArrowUp: move((at) => at - 1),
      ArrowDown: move((at) => at + 1),
      Home: move(() => 0),
      End: move(() => this.listed.length - 1),
      ArrowRight: () => this.unfold(),
      ArrowLeft: () => this.fold(),
      Enter: choose,
      " ": choose,
    });
    byId("colour-by").addEventListener("change", () => this.draw());
    theme.listeners.push(() => this.root && this.draw());
  }

  show(ops) {
    const names = ops.known.filter((name) => name !== "budget");
    if (ops.known.includes("budget")) names.unshift("share");
    const title = (name) => ERRORS[name]?.toLowerCase() ?? "own error ÷ budget";
    byId("colour-by").replaceChildren(...names.map((name) => new Option(title(name), name)));
    byId("colour-by").parentNode.hidden = byId("tree-scale").hidden = !names.length;
    // Only a wrong kernel stands out by its own error.
    const isOwn = ops.findings.slice(0, 1).every(({ row }) => ops.own_error[row] > ops.budget[row]);
    byId("colour-by").selectedIndex = isOwn ? 0 : names.length - 1;
    if (!ops.findings.length && names.includes("compiled")) byId("colour-by").value = "compiled";
    this.root = new Module("", null);
    this.leaves = new Map();
    this.ops = ops;
    const columns = names.map((name) => ops[name]);
    for (let row = 0; row < ops.length; row++) {
      const leaf = this.moduleOf(row);
      for (let at = 0; at < names.length; at++) leaf.note(names[at], columns[at][row]);
    }
    for (const leaf of this.leaves.values()) {
      for (const module of leaf.lineage())
        for (const name of names) module.note(name, leaf.largest[name]);
    }
    this.markFindings(ops);
    this.active = ops.findings.length ? this.moduleOf(ops.findings[0].row) : this.root.visible()[0];
    for (const module of this.active.parent.lineage()) module.isOpen = true;
  }

  moduleOf(row) {
    const ops = this.ops;
    const key = ops.root[row] * ops.texts.length + ops.module[row];
    if (!this.leaves.has(key))
      this.leaves.set(key, this.find(ops.text("root", row), ops.text("module", row)));
    return this.leaves.get(key);
  }

  find(root, path) {
    const top = this.root.child(root || (path ? "(model)" : "(outside modules)"));
    return path ? path.split(".").reduce((module, name) => module.child(name), top) : top;
  }

  at(address) {
    return address?.split(".").reduce((module, name) => module?.children.get(name), this.root);
  }

  markFindings(ops) {
    for (const { row, modules } of ops.findings) {
      const paths = new Set(modules);
      const alike = [...this.leaves.values()].filter(
        (leaf) => leaf.depth > 1 && paths.has(leaf.path),
      );
      for (const leaf of [this.moduleOf(row), ...alike]) {
        for (const module of leaf.lineage()) module.isGuilty = true;
      }
    }
  }

  unfold() {
    if (this.active.isOpen) return this.activate(this.active.children.values().next().value);
    this.active.isOpen = true;
    this.activate(this.active);
  }

  fold() {
    const isFoldable = this.active.isOpen && this.active.children.size;
    if (isFoldable) this.active.isOpen = false;
    this.activate(isFoldable || this.active.depth === 1 ? this.active : this.active.parent);
  }

  activate(module) {
    if (!module) return;
    this.active = module;
    this.draw();
    const item = this.holder.querySelector(".active");
    const top = item.offsetTop - this.holder.offsetTop;
    const lowest = top + item.offsetHeight - this.holder.clientHeight;
    this.holder.scrollTop = clamp(this.holder.scrollTop, lowest, top);
  }

  draw() {
    const name = byId("colour-by").value;
    this.scale = name === "share" ? SHARE_SCALE : ERROR_SCALE;
    byId("coolest").textContent = figure(this.scale.low);
    byId("hottest").textContent = figure(this.scale.high);
    const items = document.createDocumentFragment();
    this.listed = this.root.visible();
    this.listed.forEach((module, at) => items.append(this.item(module, at, module.largest[name])));
    this.holder.replaceChildren(items);
    this.holder.setAttribute("aria-activedescendant", `module-${this.listed.indexOf(this.active)}`);
  }

  item(module, at, error) {
    const isParent = module.children.size > 0;
    const twist = element(
      "span",
      { class: "twist", "aria-hidden": true },
      isParent && (module.isOpen ? "▾" : "▸"),
    );
    twist.style.marginLeft = `${Math.min(module.depth - 1, 12) * 12}px`;
    const swatch = element("span", { class: "swatch" });
    swatch.style.background = this.scale.colour(error);
    const onclick = (event) => {
      this.active = module;
      if (event.target === twist) module.isOpen = !module.isOpen;
      else this.explorer.scopeTo(module);
      this.draw();
    };
    const attributes = {
      id: `module-${at}`,
      role: "treeitem",
      class: `${module.isGuilty ? "guilty" : ""} ${module === this.active ? "active" : ""}`,
      title: module.path + (module.isGuilty ? ": has a finding" : ""),
      "aria-level": module.depth,
      "aria-expanded": isParent ? module.isOpen : undefined,
      "aria-selected": module === this.explorer.scope,
      onclick,
    };
    const label = element("span", { class: "name" }, module.name);
    return element(
      "div",
      attributes,
      twist,
      label,
      swatch,
      element("span", { class: "number" }, figure(error ?? NaN)),
    );
  }
}
