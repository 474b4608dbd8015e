// Reads image files, and shows them.

import { element, iconButton } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
const MAX_MIB = 32; // in base64, that leaves room in a request of 64 MiB

/** Gives a data URL, or throws an Error whose message is for the user. */
export async function readImage(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP, GIF or BMP image.`);
  if (file.size > MAX_MIB * 2 ** 20)
    throw new Error(`${file.name} is over the limit of ${MAX_MIB} MiB. Save it smaller.`);
  return new Promise((resolve, reject) => {
    const [reader, image] = [new FileReader(), new Image()];
    reader.onload = () => (image.src = reader.result);
    image.onload = () => resolve(reader.result);
    reader.onerror = image.onerror = () => reject(new Error(`${file.name} cannot be read as an image.`));
    reader.readAsDataURL(file);
  });
}

/** The items of a list. With `onRemove`, each has a button that calls it with its index. */
export function thumbnails(images, onRemove = null) {
  return images.map((src, index) => {
    const item = element("li", {}, element("img", { src, alt: `Image ${index + 1}` }));
    if (onRemove) item.append(iconButton("close", `Remove image ${index + 1}`, () => onRemove(index)));
    return item;
  });
}
