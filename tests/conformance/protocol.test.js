// The published suite's own command line finds no tests, so it is called from here.
import process from "node:process";

import { runConformanceTests } from "@durable-streams/server-conformance-tests";

runConformanceTests({ baseUrl: process.env.SERVER_URL });
