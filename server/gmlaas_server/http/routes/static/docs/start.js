// Swagger UI. Without `validatorUrl: null` it would tell swagger.io this server's address.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#swagger-ui", deepLinking: true, validatorUrl: null });
