// What every page needs. Users' text reaches the page only as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function swatch(colour) {
  const made = element("span", "swatch");
  made.style.background = colour;
  return made;
}

for (const button of document.querySelectorAll("button.copy")) {
  button.onclick = () => {
    getSelection().selectAllChildren(button.nextElementSibling);
    // A notebook's frame may not write to the clipboard. The text is then left selected.
    navigator.clipboard.writeText(button.nextElementSibling.textContent)
      .then(() => { button.textContent = "Copied"; }, () => {});
  };
}
