// Requests to /admin. The admin key is kept in memory alone, so a reload signs out.
const TIMEOUT_MS = 10000;

let adminKey = null;

export const isSignedIn = () => adminKey !== null;

export function useKey(key) {
  adminKey = key;
}

// An error has the `status` of the server's reply, if there was one.
export async function call(path, method = "GET", body) {
  const response = await fetch(path, {
    method,
    headers: { authorization: `Bearer ${adminKey}` },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({ detail: `status ${response.status}` }));
  throw Object.assign(new Error(detail), { status: response.status });
}

export const findKeys = (search) => call(`keys?${new URLSearchParams(search)}`);
