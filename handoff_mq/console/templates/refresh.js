// Replaces only <main>, so that what is being typed in the header stays.
setInterval(async () => {
  if (document.hidden) return;
  const answer = await fetch(location.href).catch(() => null);
  if (answer?.ok) {
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    document.querySelector("main").replaceWith(page.querySelector("main"));
  } else {
    document.querySelector("#stale").hidden = false;
  }
}, 15000);
