// The text is only ever put into text nodes, so markup in it stays text.
const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const nExperts = data.colours.length;
const state = { layer: data.layers >> 1, choice: 0, expert: null, token: 0 };
const tokens = [], views = [];

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const painted = (expert, element) => ((element.style.background = data.colours[expert]), element);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const signed = (nats) => (nats === null ? "–" : (nats <= -0.0005 ? "-" : "+") + Math.abs(nats).toFixed(3));
const visible = (text) => text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, "\ufffd");
const oneLine = (text) => visible(text).replaceAll("\n", "↵").replaceAll("\t", "→");
const slot = (token, layer, choice) => (token.position * data.layers + layer) * data.choices + choice;
const expertOf = (token) => token.passage.experts[slot(token, state.layer, state.choice)];

function update(changes) {
  Object.assign(state, changes);
  for (const token of tokens) {
    const expert = expertOf(token);
    painted(expert, token.span).dataset.expert = expert;
    token.span.classList.toggle("faded", state.expert !== null && expert !== state.expert);
  }
  for (const key of ["layer", "choice"]) {
    $(`${key}s`).querySelectorAll("button").forEach((button, n) => (button.ariaPressed = n === state[key]));
  }
  document.querySelectorAll(".layer").forEach((span) => (span.textContent = state.layer));
  [...$("legend").children].forEach((button, expert) => {
    const load = percent(data.experts[state.layer][expert].load);
    button.title = `expert ${expert}: ${load} of assignments`;
    button.textContent = nExperts > 16 ? expert : `expert ${expert} · ${load}`;
    button.ariaPressed = expert === state.expert;
  });
  for (const view of views) view.signal("layer", state.layer).runAsync();
  showPath(state.token);
  showExpert(state.expert ?? expertOf(tokens[state.token]));
}

function showPath(number) {
  tokens[state.token].span.classList.remove("current");
  const token = tokens[(state.token = number)], { passage, position } = token;
  token.span.classList.add("current");
  const steps = Array.from({ length: data.layers }, (_, layer) => {
    const shares = Array.from({ length: data.choices }, (_, choice) => {
      const expert = passage.experts[slot(token, layer, choice)], weight = passage.weights[slot(token, layer, choice)];
      const title = `expert ${expert}, weight ${weight}%`, label = data.choices > 4 ? `${expert}` : `${expert} · ${weight}%`;
      const share = painted(expert, make("span", { className: "share", title }, label));
      share.style.flex = `${weight} 1 auto`;
      return share;
    });
    return make("div", { className: layer === state.layer ? "step current" : "step" }, make("span", {}, `layer ${layer}`), ...shares);
  });
  const loss = passage.loss[position] < 0 ? "" : ` loss ${passage.loss[position].toFixed(1)}`;
  $("path").replaceChildren(
    make("h2", {}, "The path of ", make("code", {}, `“${oneLine(token.text)}”`), make("span", { className: "note" }, loss)),
    make("div", { className: "steps" }, ...steps),
  );
}

function table(headings, rows) {
  const line = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
  return make("table", {}, line("th", headings), ...rows.map((cells) => line("td", cells)));
}

function showExpert(expert) {
  const { load, cost, domains, typical } = data.experts[state.layer][expert];
  let summary = `It takes ${percent(load)} of assignments; an even share is ${percent(1 / nExperts)}.`;
  if (cost !== null) {
    summary += ` Switched off, it costs ${signed(cost)} nats a token; random routing in this layer costs ${signed(data.random[state.layer])}.`;
  }
  const examples = typical.map(([before, token, after, here, all]) => [
    make(
      "div",
      { className: "context" },
      make("span", {}, oneLine(before)),
      make("span", {}, painted(expert, make("mark", {}, oneLine(token))), oneLine(after)),
    ),
    `${percent(here / all)} of ${all.toLocaleString("en")}`,
  ]);
  $("expert").replaceChildren(
    make("h2", {}, painted(expert, make("span", { className: "chip" }, `Expert ${expert}`)), ` in layer ${state.layer}`),
    make("p", { className: "note" }, summary),
    table(["typical tokens", "sent here"], examples),
    table(["domain", "its tokens", "cost if off"], domains.map(([name, share, rise]) => [oneLine(name), percent(share), signed(rise)])),
  );
}

function addPassage(passage) {
  const paragraph = make("div", { dir: "auto" });
  // A character made of several tokens is shown once, with the routing of the last.
  passage.pieces.forEach((text, position) => {
    if (!text) return;
    const span = make("span", { className: "token" }, visible(text).replaceAll("\n", "↵\n"));
    const number = tokens.push({ passage, position, text, span }) - 1;
    span.onpointerenter = () => {
      showPath(number);
      if (state.expert === null) showExpert(expertOf(tokens[number]));
    };
    span.onclick = () => choose(expertOf(tokens[number]));
    paragraph.append(span);
  });
  $("text").append(make("h3", {}, `${oneLine(passage.domain)}, document ${passage.document}`), paragraph);
}

const choose = (expert) => update({ expert: expert === state.expert ? null : expert });

function addSwitch(key, labels) {
  if (labels.length <= 12) {
    $(`${key}s`).append(...labels.map((label, n) => make("button", { onclick: () => update({ [key]: n }) }, label)));
    return;
  }
  const menu = make("select", { onchange: () => update({ [key]: menu.selectedIndex }) }, ...labels.map((label) => new Option(label)));
  menu.selectedIndex = state[key];
  $(`${key}s`).append(menu);
}

data.passages.forEach(addPassage);
addSwitch("layer", Array.from({ length: data.layers }, (_, n) => `${n}`));
addSwitch("choice", Array.from({ length: data.choices }, (_, n) => ["first", "second"][n] ?? `${n + 1}`));
$("legend").classList.toggle("many", nExperts > 16);
$("legend").append(...data.colours.map((_, expert) => painted(expert, make("button", { onclick: () => choose(expert) }))));
$("numbers").onchange = () => $("text").classList.toggle("numbered", $("numbers").checked);
$("numbers").checked = nExperts > 8; // No reader can tell more colours than that apart.
$("numbers").onchange();
$("text").onkeydown = (event) => {
  const next = state.token + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? NaN);
  if (!tokens[next]) return;
  tokens[next].span.onpointerenter();
  tokens[next].span.scrollIntoView({ block: "nearest" });
};
update({});

Promise.all(
  Object.entries(data.charts).map(async ([name, spec]) => {
    const actions = { export: true, source: false, compiled: false, editor: false };
    const fitted = { ...spec, width: "container", autosize: { type: "fit-x", contains: "padding", resize: true } };
    const { view } = await vegaEmbed($(`chart-${name}`), fitted, { actions, downloadFileName: name, scaleFactor: 3 });
    views.push(view.signal("layer", state.layer));
  }),
).then(() => (document.body.dataset.ready = "true"));
