// usage: node read.js URL MODE
// Follows a stream to its end with the stock client, and prints each event.
import console from "node:console";
import process from "node:process";

import { stream } from "@durable-streams/client";

const response = await stream({ url: process.argv[2], offset: "-1", live: process.argv[3] });
for await (const event of response.jsonStream()) console.log(JSON.stringify(event));
